// One operand's way from global memory, through bfloat16 terms in shared memory, into fragments.
#pragma once

#include "kernels/arch/sm80/instructions.cuh"
#include "kernels/common/terms.cuh"

namespace paddle_moe::mixed {

constexpr int kThreads = 128;
constexpr int kTileK = 32;

// A matrix [size,K] if it is K-major, and otherwise [K,size]. `size` is M or N.
struct Matrix {
  const void* data;
  int size;
};

// The terms that hold every bit of a T.
template <class T>
constexpr int kExactTerms = std::is_same_v<T, float> ? 3 : (std::is_same_v<T, half> ? 2 : 1);

template <class T, int kTileSize, bool kKMajor, int kTermCount = kExactTerms<T>>
class Operand {
  static constexpr int kRows = kKMajor ? kTileSize : kTileK,
                       kColumns = kKMajor ? kTileK : kTileSize;
  static constexpr int kChunk = 16 / sizeof(T), kRowThreads = kColumns / kChunk;
  static constexpr int kPassRows = kThreads / kRowThreads, kPasses = kRows / kPassRows;

 public:
  static constexpr int kTerms = kTermCount;

  // The padding spreads the rows over the banks.
  struct alignas(16) Shared {
    uint16_t terms[kTerms][kRows][kColumns + 8];
  };

  // The tile begins at `first` along M or N, and at `first_k`.
  __device__ Operand(const Matrix& matrix, int k_size, int first, int first_k)
      : stride_(kKMajor ? k_size : matrix.size),
        size_left_(matrix.size - first - (kKMajor ? row() : column())) {
    next_ = static_cast<const T*>(matrix.data) +
            (int64_t{kKMajor ? first : first_k} + row()) * stride_ + (kKMajor ? first_k : first) +
            column();
  }

  // Loads the next step into registers, with zeros outside the matrix and from `k_left` on.
  __device__ __forceinline__ void load(int k_left) {
    const int rows = kKMajor ? size_left_ : k_left - row(),
              columns = kKMajor ? k_left - column() : size_left_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      chunks_[pass] = {};
      if (pass * kPassRows < rows && columns > 0)
        chunks_[pass] =
            *reinterpret_cast<const uint4*>(next_ + int64_t{pass * kPassRows} * stride_);
    }
    next_ += kKMajor ? kTileK : int64_t{kTileK} * stride_;
  }

  __device__ __forceinline__ void store(Shared& shared) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Pack<uint32_t, kChunk / 2> terms[kTerms];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const uint32_t* words = &chunks_[pass].x;
        if constexpr (std::is_same_v<T, bfloat16>) {
          terms[0].values[i] = words[i];
        } else {
          float2 rest = pair(words, i);
          for (auto& term : terms) term.values[i] = take_term<bfloat16>(rest);
        }
      }
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        uint16_t* target = &shared.terms[term][row() + pass * kPassRows][column()];
        *reinterpret_cast<Pack<uint32_t, kChunk / 2>*>(target) = terms[term];
      }
    }
  }

  // Each term of 16 × 16 values from `first` and `k`. They are one A fragment, or two B fragments.
  template <bool kIsB>
  __device__ __forceinline__ static void read(const Shared& shared, int first, int k,
                                              uint32_t (&fragments)[kTerms][4]) {
    const int lane = threadIdx.x % 32, inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
    first += kIsB ? outer : inner, k += kIsB ? inner : outer;
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      load_matrices<!kKMajor>(
          shared_address(
              &shared.terms[term][(kKMajor ? first : k) + lane % 8][kKMajor ? k : first]),
          fragments[term]);
    }
  }

 private:
  __device__ static int row() { return threadIdx.x / kRowThreads; }
  __device__ static int column() { return threadIdx.x % kRowThreads * kChunk; }

  __device__ __forceinline__ static float2 pair(const uint32_t* words, int i) {
    if constexpr (std::is_same_v<T, float>) {
      return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
    } else {
      return unpack<T>(words[i]);
    }
  }

  const T* next_;
  int stride_, size_left_;
  uint4 chunks_[kPasses];
};

}  // namespace paddle_moe::mixed
