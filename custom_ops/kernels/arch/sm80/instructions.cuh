// cp.async, ldmatrix and mma.sync. Addresses in shared memory are 32-bit offsets.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"

namespace paddle_moe {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class T>
__device__ __forceinline__ T& at_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Where branches store different registers of an array, the compiler would merge plain stores into
// one, and move the array to local memory.
__device__ __forceinline__ void store_shared(float& target, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(shared_address(&target)), "f"(value) : "memory");
}

// Copies `bytes` (16 or 0) from x + row · stride, and pads them to 16 with zeros. The carry chain
// becomes one instruction, where ptxas would make three of a mad.wide.
__device__ __forceinline__ void copy_chunk(uint32_t target, const char* x, int row, int stride,
                                           int bytes) {
  asm volatile(
      "{ .reg .u32 low, high; .reg .u64 source;\n"
      "  mov.b64 {low, high}, %1;\n"
      "  mad.lo.cc.u32 low, %2, %3, low;\n"
      "  madc.hi.u32 high, %2, %3, high;\n"
      "  mov.b64 source, {low, high};\n"
      "  cp.async.cg.shared.global.L2::128B [%0], [source], 16, %4; }" ::"r"(target),
      "l"(x), "r"(row), "r"(stride), "r"(bytes));
}

__device__ __forceinline__ void copy_float(uint32_t target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source));
}

__device__ __forceinline__ void copy_float(float& target, const float* source) {
  copy_float(shared_address(&target), source);
}

// Like atomicAdd(counter, 1). ptxas would share that among a warp's lanes, and wait for it at once.
// It does the same with an increment whose limit is the greatest unsigned number.
__device__ __forceinline__ int take_number(int32_t* counter) {
  return atomicInc(reinterpret_cast<unsigned*>(counter), INT32_MAX);
}

// Closes a group of the thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most `pending` of the thread's groups, the latest, are still in flight. The
// instruction takes only a constant.
template <int kMost>
__device__ __forceinline__ void await_copies(int pending = kMost) {
  if (pending <= kMost) asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
  if constexpr (kMost > 0) await_copies<kMost - 1>(pending);
}

// Reads two matrices of 8 × 8. Each of the first 16 lanes gives the address of one row.
__device__ __forceinline__ void load_two_matrices(uint32_t address, uint32_t* two) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(two[0]), "=r"(two[1])
               : "r"(address));
}

// Reads four matrices of 8 × 8. Each lane gives the address of one row.
template <bool kTransposes = false>
__device__ __forceinline__ void load_matrices(uint32_t address, uint32_t* four) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address));
  }
}

// d [16,8] += a [16,16] · b [16,8], by one warp. A thread has four values of d and two words of b.
template <class T>
__device__ __forceinline__ void warp_mma(float* d, const uint32_t (&a)[4], const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
#define MOE_MMA(TYPE)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, half>) {
    MOE_MMA("f16");
  } else {
    MOE_MMA("bf16");
  }
#undef MOE_MMA
#endif
}

// Tensor cores take FP8 from sm_89 on, and CUDA has the instruction from 12.4.
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
constexpr bool kHasE4m3Mma = true;
#else
constexpr bool kHasE4m3Mma = false;
#endif

// The same for a [16,32] and b [32,8] in E4M3.
__device__ __forceinline__ void warp_mma_e4m3(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace paddle_moe
