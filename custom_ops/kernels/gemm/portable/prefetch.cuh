// How operands reach shared memory.
#pragma once

#include "kernels/gemm/portable/mma.cuh"

namespace paddle_moe::portable {

constexpr int kPack = 8;

// Elements of a row in global memory. Those from `size` on read as zero.
template <class T>
struct Span {
  const T* data;
  int size;
};

// This holds a [kRows,kColumns] operand in registers while the one before is multiplied.
template <class T, int kRows, int kColumns>
class Prefetch {
  static constexpr int kPacks = kRows * kColumns / kPack / kThreads;

 public:
  template <class Locate>
  __device__ void read(Locate&& locate) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Span<T> span = locate(row(i), column());
      if (span.size >= kPack &&
          reinterpret_cast<uintptr_t>(span.data) % alignof(Pack<T, kPack>) == 0) {
        packs_[i] = *reinterpret_cast<const Pack<T, kPack>*>(span.data);
      } else {
        for (int j = 0; j < kPack; ++j) packs_[i].values[j] = j < span.size ? span.data[j] : T(0.f);
      }
    }
  }

  template <class U, int kStride>
  __device__ void write(U (&shared)[kRows][kStride]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Pack<U, kPack> converted;
      for (int j = 0; j < kPack; ++j) converted.values[j] = static_cast<U>(packs_[i].values[j]);
      *reinterpret_cast<Pack<U, kPack>*>(&shared[row(i)][column()]) = converted;
    }
  }

  template <class U, int kStride>
  __device__ void write_transposed(U (&shared)[kColumns][kStride]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      for (int j = 0; j < kPack; ++j)
        shared[column() + j][row(i)] = static_cast<U>(packs_[i].values[j]);
    }
  }

 private:
  __device__ static int row(int i) { return (threadIdx.x + i * kThreads) / (kColumns / kPack); }
  __device__ static int column() { return threadIdx.x % (kColumns / kPack) * kPack; }

  Pack<T, kPack> packs_[kPacks];
};

}  // namespace paddle_moe::portable
