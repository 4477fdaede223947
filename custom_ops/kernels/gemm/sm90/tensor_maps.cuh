// TMA descriptions of the operands. TMA reads zeros, and writes nothing, outside a described
// tensor.
#pragma once

#include <array>

#include "kernels/common/driver.cuh"
#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90 {

constexpr uint64_t kElementBytes = 2;

struct Dimension {
  uint64_t size;
  uint64_t stride;  // in elements
  uint32_t box;
};

template <size_t kRank>
Status encode(CUtensorMap* map, const void* base, const Dimension (&innermost_first)[kRank],
              CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  std::array<uint64_t, kRank> sizes, strides;
  std::array<uint32_t, kRank> box, steps;
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = innermost_first[i].size;
    strides[i] = innermost_first[i].stride * kElementBytes;
    box[i] = innermost_first[i].box;
    steps[i] = 1;
  }
  static const auto encoder =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUresult error =
      !encoder ? CUDA_ERROR_NOT_FOUND
               : encoder(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(base),
                         sizes.data(), strides.data() + 1, box.data(), steps.data(),
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return error == CUDA_SUCCESS ? Status{} : explain(error, "making a TMA descriptor");
}

// FP8 is described as pairs, which makes its lines those of the other formats.
inline uint64_t described_k(const GemmParams& p) {
  return p.format == Format::kFp8 ? p.shape_k / 2 : p.shape_k;
}

// Experts and halves are dimensions of their own, so that no box runs on into the next one.
inline Status weight_map(CUtensorMap* map, const GemmParams& p) {
  if (!uses_weight_map(p.format)) return {};
  const void* base = p.w.data;
  const uint64_t shape_k = described_k(p), shape_n = p.shape_n, halves = p.halves();
  const Dimension experts{static_cast<uint64_t>(p.segments.experts), shape_k * p.columns(), 1};
  // Fetching a second line with each costs an H200 up to 7% where the weights' bytes are the limit.
  constexpr auto kOneLine = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  if (p.trans_b || p.format == Format::kFp8) {
    return encode(
        map, base,
        {{shape_k, 1, kLine}, {shape_n, shape_k, kLine}, {halves, shape_n * shape_k, 1}, experts},
        p.format == Format::kFp8 ? kOneLine : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }
  return encode(
      map, base,
      {{shape_n, 1, kLine}, {halves, shape_n, 1}, {shape_k, halves * shape_n, kLine}, experts},
      kOneLine);
}

inline Status matrix_map(CUtensorMap* map, const void* data, uint64_t rows, uint64_t width,
                         uint32_t box_rows) {
  return encode(map, data, {{width, 1, kLine}, {rows, width, box_rows}});
}

// TMA clips only at a tensor's edge, and a tile's rows may end anywhere. So rows are described
// twice: coordinates (i, j, kEdge) mean row i + j − kEdge, and i is clipped at kEdge. The box at
// (kEdge − n, first + n, kEdge) then covers just the n rows from `first`.
//
// The last dimension supplies the −kEdge rows, by overflowing 64 bits. Moving the base back would
// be simpler, but it must be mapped memory: TMA touches it for a box wholly outside the tensor.
inline Status row_map(CUtensorMap* map, const void* data, uint64_t rows, uint64_t width,
                      uint64_t stride, uint32_t box_rows = kRowBox) {
  constexpr uint64_t kOverflowingStride = (uint64_t{1} << 63) / kEdge;  // × kEdge × 2 bytes = 2⁶⁴
  return encode(map, data,
                {{width, 1, kLine},
                 {kEdge, stride, box_rows},
                 {rows + 1, stride, 1},
                 {kEdge + 1, kOverflowingStride - stride, 1}});
}

}  // namespace paddle_moe::sm90
