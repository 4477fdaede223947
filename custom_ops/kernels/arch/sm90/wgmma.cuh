// wgmma with N as a template argument.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
// CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED would bring the same sizes, but compiles 7 times longer.
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "kernels/arch/accumulators.cuh"
#include "kernels/arch/sm90/layout.h"
#include "kernels/common/terms.cuh"

namespace paddle_moe::sm90 {

namespace gmma = cute::SM90::GMMA;

template <class T, int kN, gmma::Major kMSide, gmma::Major kNSide = gmma::Major::K>
struct Instruction;

template <class T, int kN>
struct FromRegisters;  // Its M side comes from registers.

template <int kN>
struct E4m3Instruction;

#define MOE_MMA_N(N)                                                             \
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
  struct E4m3Instruction<N> : gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<> {}
// clang-format off
MOE_MMA_N(8);
MOE_MMA_N(16);  MOE_MMA_N(32);  MOE_MMA_N(48);  MOE_MMA_N(64);  MOE_MMA_N(80);  MOE_MMA_N(96);
MOE_MMA_N(112); MOE_MMA_N(128); MOE_MMA_N(144); MOE_MMA_N(160); MOE_MMA_N(176); MOE_MMA_N(192);
// clang-format on
#undef MOE_MMA_N

// These use as many of the accumulators as there are indices.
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

// Keeps the compiler from moving uses of the first kCount accumulators above a wait for wgmma.
template <int kCount = kMostMmaN / 2, int kAcc>
__device__ __forceinline__ void fence_accumulators(float (&acc)[kAcc]) {
#pragma unroll
  for (int i = 0; i < lesser(kCount, kAcc); ++i) cute::warpgroup_fence_operand(acc[i]);
}

// One MMA takes 32 bytes of K. This is that step along a line, in the descriptors' units.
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
