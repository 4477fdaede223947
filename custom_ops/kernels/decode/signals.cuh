// How blocks tell each other that results are in global memory.
#pragma once

#include <cstdint>

#include "kernels/common/wait_limit.cuh"

namespace paddle_moe::decode {

// The counter grows once all that the thread has written or synchronised with can be seen.
__device__ __forceinline__ void announce(int32_t* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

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

}  // namespace paddle_moe::decode
