// How blocks tell each other that results are in global memory.
#pragma once

#include "kernels/decode/sm90/pipeline.cuh"

namespace paddle_moe::sm90::decode {

// The fence takes a microsecond, so a warp of its own waits for it, and not the consumers.
struct Publisher {
  Shared& shared;
  uint32_t parity = 0;

  // All consumer threads call this. The counter grows once what they have written can be seen.
  __device__ __forceinline__ void request(int32_t* counter, int amount) {
    parity ^= 1;
    wait(shared.update_empty, parity);
    if (threadIdx.x == 0) shared.update = {counter, amount};
    shared.update_full.arrive();
  }

  // The publisher's warp calls this. It returns after the request for the counter `last`.
  __device__ __forceinline__ void run(const int32_t* last) {
    for (CounterUpdate update{}; update.counter != last; parity ^= 1) {
      wait(shared.update_full, parity);
      update = shared.update;
      shared.update_empty.arrive();
      if (threadIdx.x % 32 == 0 && update.amount > 0) {
        asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(update.counter),
                     "r"(update.amount)
                     : "memory");
      }
      __syncwarp();
    }
  }
};

__device__ __forceinline__ void await_count(const int32_t* counter, int wanted) {
  WaitLimit limit;
  for (int count = -1; count < wanted; limit.spend()) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  }
}

// Small results need no counter and no fence. Their memory is zeroed, and a zero is written as −0,
// so any other bits show that a result has arrived.
__device__ __forceinline__ uint32_t never_zero(float value) {
  return __float_as_uint(value == 0.f ? -0.f : value);
}

// Reads four floats from each of `rows`, of `stride` bytes, until all have been written. A negative
// row gives zeros. The loads are ordered, so that ptxas has them all in flight at once.
template <int kCount>
__device__ __forceinline__ void read_once_written(const void* first_row, const int (&rows)[kCount],
                                                  int stride, float (&values)[kCount][4]) {
#pragma unroll
  for (int n = 0; n < 4 * kCount; ++n) values[n / 4][n % 4] = -0.f;
  WaitLimit limit;
  for (bool all_written = false; !all_written; limit.spend()) {
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      asm volatile(
          "{ .reg .pred exists; .reg .u64 address;\n"
          "  setp.ge.s32 exists, %5, 0;\n"
          "  mad.wide.u32 address, %5, %6, %4;\n"
          "  @exists ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [address]; }"
          : "+f"(values[i][0]), "+f"(values[i][1]), "+f"(values[i][2]), "+f"(values[i][3])
          : "l"(first_row), "r"(rows[i]), "r"(stride)
          : "memory");
    }
    uint32_t least[4] = {1, 1, 1, 1};
#pragma unroll
    for (int n = 0; n < 4 * kCount; ++n)
      least[n % 4] = min(least[n % 4], __float_as_uint(values[n / 4][n % 4]));
    all_written = least[0] & least[1] & least[2] & least[3];
  }
}

}  // namespace paddle_moe::sm90::decode
