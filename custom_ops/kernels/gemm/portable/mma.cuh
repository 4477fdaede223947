// Two ways to multiply a tile's operands in shared memory: tensor cores, and true float32.
#pragma once

#include <mma.h>

#include <type_traits>

#include "kernels/common/dtype.cuh"

namespace paddle_moe::portable {

constexpr int kThreads = 128;
constexpr int kTileRows = 64;
constexpr int kTileColumns = 128;
constexpr int kTileK = 32;

// The padding spreads rows over the banks.
template <class T, int kRows, int kColumns>
using Padded = T[kRows][kColumns + 16 / sizeof(T)];

template <class T, bool kTransB>
struct Operands {
  static constexpr int kWeightRows = kTransB ? kTileColumns : kTileK;
  static constexpr int kWeightColumns = kTransB ? kTileK : kTileColumns;
  alignas(32) Padded<T, kTileRows, kTileK> x;
  alignas(32) Padded<T, kWeightRows, kWeightColumns> w;

  __device__ const T& weight(int k, int column) const {
    return kTransB ? w[column][k] : w[k][column];
  }
};

using Accumulators = Padded<float, kTileRows, kTileColumns>;

// A warp owns 32 columns of every row.
template <class T, bool kTransB>
class TensorCoreMma {
  template <class Use, class Element, class Layout = void>
  using Fragment = nvcuda::wmma::fragment<Use, 16, 16, 16, Element, Layout>;
  using WeightLayout =
      std::conditional_t<kTransB, nvcuda::wmma::col_major, nvcuda::wmma::row_major>;

 public:
  __device__ TensorCoreMma() {
    for (auto& row : acc_) {
      for (auto& sum : row) nvcuda::wmma::fill_fragment(sum, 0.f);
    }
  }

  __device__ void add(const Operands<T, kTransB>& operands, int rows) {
#pragma unroll
    for (int k = 0; k < kTileK; k += 16) {
      Fragment<nvcuda::wmma::matrix_b, T, WeightLayout> w[2];
      for (int j = 0; j < 2; ++j) {
        load_matrix_sync(w[j], &operands.weight(k, column(j)), sizeof(operands.w[0]) / sizeof(T));
      }
#pragma unroll
      for (int i = 0; i < kTileRows / 16; ++i) {
        if (16 * i >= rows) continue;
        Fragment<nvcuda::wmma::matrix_a, T, nvcuda::wmma::row_major> x;
        load_matrix_sync(x, &operands.x[16 * i][k], sizeof(operands.x[0]) / sizeof(T));
        for (int j = 0; j < 2; ++j) mma_sync(acc_[i][j], x, w[j], acc_[i][j]);
      }
    }
  }

  __device__ void write(Accumulators& acc) const {
    for (int i = 0; i < kTileRows / 16; ++i) {
      for (int j = 0; j < 2; ++j) {
        store_matrix_sync(&acc[16 * i][column(j)], acc_[i][j], sizeof(acc[0]) / sizeof(float),
                          nvcuda::wmma::mem_row_major);
      }
    }
  }

 private:
  __device__ static int column(int j) { return threadIdx.x / 32 * 32 + 16 * j; }

  Fragment<nvcuda::wmma::accumulator, float> acc_[kTileRows / 16][2];
};

// A thread owns every 8th row and every 16th column.
template <bool kTransB>
class FloatMma {
 public:
  __device__ void add(const Operands<float, kTransB>& operands, int /*rows*/) {
#pragma unroll 4
    for (int k = 0; k < kTileK; ++k) {
      for (int i = 0; i < 8; ++i) {
        for (int j = 0; j < 8; ++j) {
          acc_[i][j] = fmaf(operands.x[row(i)][k], operands.weight(k, column(j)), acc_[i][j]);
        }
      }
    }
  }

  __device__ void write(Accumulators& acc) const {
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < 8; ++j) acc[row(i)][column(j)] = acc_[i][j];
    }
  }

 private:
  __device__ static int row(int i) { return threadIdx.x / 16 + 8 * i; }
  __device__ static int column(int j) { return threadIdx.x % 16 + 16 * j; }

  float acc_[8][8] = {};
};

// What shared memory holds for weights of type W. Turing's tensor cores have no bfloat16.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, bfloat16>, float, W>;
#else
template <class W>
using Operand = W;
#endif

template <class T, bool kTransB>
using Mma =
    std::conditional_t<std::is_same_v<T, float>, FloatMma<kTransB>, TensorCoreMma<T, kTransB>>;

}  // namespace paddle_moe::portable
