// Fetching into L2, and discarding from it. Unlike a load, a fetch is safe while the launch before
// may still write.
#pragma once

#include "kernels/common/dtype.h"

namespace paddle_moe {

// Only Hopper does. The start and the size must be multiples of 16 bytes.
__device__ __forceinline__ void prefetch_bytes(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch(Integers array, int64_t index) {
  prefetch_line(static_cast<const int32_t*>(array.data) + (index << array.is_int64));
}

// The first warps of all blocks share the work.
__device__ __forceinline__ void prefetch(Bytes span) {
  constexpr int kPiece = 8192;
  if (threadIdx.x >= 32) return;
  for (int64_t at = (threadIdx.x * int64_t{gridDim.x} + blockIdx.x) * kPiece; at < span.size;
       at += int64_t{gridDim.x} * 32 * kPiece) {
    prefetch_bytes(static_cast<const char*>(span.data) + at,
                   lesser<int64_t>(kPiece, span.size - at));
  }
}

// Drops the 128 bytes of a line of scratch, so that they need not be written to memory. They are
// undefined afterwards. Only Hopper does.
__device__ __forceinline__ void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 900
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

}  // namespace paddle_moe
