// How one depth step's operands reach shared memory, in each format.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90 {

constexpr auto kKeepInL2 = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kReadOnce = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

struct alignas(16) StepScales {
  float weights[kWeightBoxes][kLine];  // FP8 has one a box
  float rows[kGroupThreads];
};

// Copies `bytes` (16 or 0) from x + token · stride, and pads them to 16 with zeros.
// The carry chain becomes one instruction, where ptxas makes three of mad.wide.
__device__ __forceinline__ void copy_chunk(uint32_t target, const char* x, int token, int stride,
                                           int bytes) {
  asm volatile(
      "{ .reg .u32 low, high; .reg .u64 source;\n"
      "  mov.b64 {low, high}, %1;\n"
      "  mad.lo.cc.u32 low, %2, %3, low;\n"
      "  madc.hi.u32 high, %2, %3, high;\n"
      "  mov.b64 source, {low, high};\n"
      "  cp.async.cg.shared.global.L2::128B [%0], [source], 16, %4; }" ::"r"(target),
      "l"(x), "r"(token), "r"(stride), "r"(bytes));
}

__device__ __forceinline__ void copy_scale(float& target, const float* source) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(&target)),
      "l"(source));
}

__device__ __forceinline__ void copy_bytes(void* target, const void* source, int bytes,
                                           Barrier& full, uint64_t hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&full)), "l"(hint)
      : "memory");
}

// A step past the depth has only zeros in x, so it may repeat the last scale.
__device__ __forceinline__ void load_row_scale(const GemmParams& p, int64_t row, int step,
                                               float& target) {
  const int blocks = p.kernel_order().blocks();
  copy_scale(target, p.x_scales + row * blocks + min(step, blocks - 1));
}

// That a WeightLoader makes in each step. FP8's scales arrive by themselves.
constexpr int weight_arrivals(Format format) { return format == Format::kFp8 ? 2 : 1; }

// One thread loads a tile's weights, as boxes[line][box], and their scales.
template <Format kFormat, int kBoxes, int kLines, bool kTransB = false>
class WeightLoader {
  static constexpr bool kFp8 = kFormat == Format::kFp8, kIntegers = !uses_weight_map(kFormat);
  static_assert(!kIntegers || kBoxes == KernelOrder::kTileBoxes);

 public:
  __device__ __forceinline__ WeightLoader(const CUtensorMap& map, const GemmParams& p, int expert,
                                          int tile)
      : map_(map), expert_(expert) {
    const KernelOrder order{kFormat, p.shape_k, p.shape_n, p.halves()};
    last_block_ = order.k_scales() - 1;
    if constexpr (kIntegers) {
      const int64_t in_stack = int64_t{expert} * order.tiles() + tile;
      values_ = static_cast<const uint8_t*>(p.w.data) + in_stack * order.tile_bytes();
      scales_[0] = p.w_scales + in_stack * order.tile_scales();
    }
#pragma unroll
    for (int i = 0; !kIntegers && i < kBoxes; ++i) {
      boxes_[i] = weight_box(is_gated(p.activation), 0, tile * kBoxes + i);
      const int n = min(boxes_[i].first_n, p.shape_n - 1);
      scales_[i] = p.w_scales + order.scale_index(expert * order.halves + boxes_[i].half, n, 0);
    }
  }

  // Makes `loaded` expect `other_bytes` too.
  __device__ __forceinline__ void load(int first_line, uint8_t* boxes, StepScales& scales,
                                       Barrier& full, int other_bytes, uint64_t hint) const {
    constexpr int kLineOfBoxes = kBoxes * box_bytes(kFormat);
    const int block = min(first_line * line_k(kFormat) / unsigned{kScaleBlock}, last_block_);
    auto* barrier = reinterpret_cast<uint64_t*>(&full);
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) copy_scale(scales.weights[i][0], scales_[i] + block);
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
    }
    full.arrive_and_expect_tx(kLines * kLineOfBoxes + kIntegers * sizeof scales.weights +
                              other_bytes);
    if constexpr (kIntegers) {
      copy_bytes(boxes, values_ + int64_t{first_line} * kLineOfBoxes, kLines * kLineOfBoxes, full,
                 hint);
      copy_bytes(scales.weights, scales_[0] + block * KernelOrder::kTileColumns,
                 sizeof scales.weights, full, hint);
    } else {
      constexpr bool kKMajor = kTransB || kFp8;
#pragma unroll
      for (int i = 0; i < kLines * kBoxes; ++i) {
        const auto [n, half] = boxes_[i % kBoxes];
        const int along = (first_line + i / kBoxes) * kLine;  // the map's elements have two bytes
        cute::SM90_TMA_LOAD_4D::copy(&map_, barrier, hint, boxes + i * kBoxBytes,
                                     kKMajor ? along : n, kKMajor ? n : half,
                                     kKMajor ? half : along, expert_);
      }
    }
  }

 private:
  const CUtensorMap& map_;
  int expert_, last_block_;
  WeightBox boxes_[kBoxes];
  const uint8_t* values_;
  const float* scales_[kBoxes];
};

}  // namespace paddle_moe::sm90
