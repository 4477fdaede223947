// wgmma with the width as a template argument.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
// CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED would bring the same widths at 7 times the compile time.
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "kernels/common/terms.cuh"
#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90 {

namespace gmma = cute::SM90::GMMA;

template <class T, int kWidth, gmma::Major kMSide, gmma::Major kNSide = gmma::Major::K>
struct Instruction;

template <class T, int kWidth>
struct FromRegisters;  // the M side

template <int kWidth>
struct Fp8Instruction;

#define MOE_WIDTH(N)                                                             \
  template <gmma::Major kMSide, gmma::Major kNSide>                              \
  struct Instruction<half, N, kMSide, kNSide>                                    \
      : gmma::MMA_64x##N##x16_F32F16F16_SS<kMSide, kNSide> {};                   \
  template <gmma::Major kMSide, gmma::Major kNSide>                              \
  struct Instruction<bfloat16, N, kMSide, kNSide>                                \
      : gmma::MMA_64x##N##x16_F32BF16BF16_SS<kMSide, kNSide> {};                 \
  template <>                                                                    \
  struct FromRegisters<half, N>                                                  \
      : gmma::MMA_64x##N##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K> {};   \
  template <>                                                                    \
  struct FromRegisters<bfloat16, N>                                              \
      : gmma::MMA_64x##N##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {}; \
  template <>                                                                    \
  struct Fp8Instruction<N> : gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<> {};
// clang-format off
MOE_WIDTH(16)  MOE_WIDTH(32)  MOE_WIDTH(48)  MOE_WIDTH(64)  MOE_WIDTH(80)  MOE_WIDTH(96)
MOE_WIDTH(112) MOE_WIDTH(128) MOE_WIDTH(144) MOE_WIDTH(160) MOE_WIDTH(176) MOE_WIDTH(192)
#undef MOE_WIDTH

// One product's sums. Thread t of a warp holds, for each 8 rows j of the tile:
//   sums[4j + i], i < 4:  feature 16·warp + t/4 + 8·(i/2),  row 8j + 2·(t%4) + i%2
using MmaAccumulators = float[kMaxRows / 2];
// clang-format on

// Uses as many of the sums as there are indices.
template <class Mma, int kAcc, size_t... kIndex>
__device__ __forceinline__ void issue(uint64_t m_side, uint64_t n_side, float (&acc)[kAcc],
                                      bool accumulate, std::index_sequence<kIndex...>) {
  Mma::fma(m_side, n_side, acc[kIndex]..., static_cast<gmma::ScaleOut>(accumulate));
}

template <class Mma, int kAcc, size_t... kIndex>
__device__ __forceinline__ void issue(const uint32_t (&m_side)[4], uint64_t n_side,
                                      float (&acc)[kAcc], bool accumulate,
                                      std::index_sequence<kIndex...>) {
  Mma::fma(m_side[0], m_side[1], m_side[2], m_side[3], n_side, acc[kIndex]...,
           static_cast<gmma::ScaleOut>(accumulate));
}

template <int kCount, int kAcc>
__device__ __forceinline__ void clear_accumulators(float (&acc)[kConsumerBoxes][kAcc]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) acc[0][i] = acc[1][i] = 0.f;
}

// Keeps the compiler from moving uses of the first kCount sums above a wait for wgmma.
template <int kCount = kMaxRows / 2, int kAcc>
__device__ __forceinline__ void fence_accumulators(float (&acc)[kAcc]) {
#pragma unroll
  for (int i = 0; i < lesser(kCount, kAcc); ++i) cute::warpgroup_fence_operand(acc[i]);
}

// Calls f with the least multiple of kStep that covers `rows`, as a constant found by bisection.
template <int kStep, int kLeast = kStep, int kMost = kMaxRows, class F>
__device__ __forceinline__ void with_mma_n(int rows, F&& f) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kStep * kStep;
  if constexpr (kLeast == kMost) {
    f(std::integral_constant<int, kLeast>{});
  } else if (rows <= kMiddle) {
    with_mma_n<kStep, kLeast, kMiddle>(rows, f);
  } else {
    with_mma_n<kStep, kMiddle + kStep, kMost>(rows, f);
  }
}

// The first of a thread's two features, within a product.
__device__ __forceinline__ int accumulator_row() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

// 32 bytes of depth lie along a line, in the descriptors' units of 16 bytes.
constexpr int kAlongLine = 32 / 16;

// Describes swizzled lines in shared memory, from an address in units of 16 bytes. An MN-major
// operand wider than a line continues `box_bytes` on.
__device__ __forceinline__ uint64_t describe(uint32_t address, int box_bytes = 0) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = box_bytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  return descriptor.desc_ | address;
}

}  // namespace paddle_moe::sm90
