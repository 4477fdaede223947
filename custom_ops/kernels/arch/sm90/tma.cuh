// TMA: descriptors of tensors, and copies. TMA reads zeros, and writes nothing, outside a tensor.
#pragma once

#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/arch/sm90/cluster.cuh"
#include "kernels/arch/sm90/layout.h"
#include "kernels/common/driver.cuh"

namespace paddle_moe::sm90 {

constexpr auto kEvictNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEvictFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
constexpr auto kEvictLast = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_LAST);

struct Dimension {
  uint64_t size;
  uint64_t stride;  // in elements
  uint32_t box;
};

// Elements are 16-bit words, which TMA only moves, or floats, which it can also add.
template <class Element = uint16_t, size_t kRank>
Status encode(CUtensorMap* map, const void* base, const Dimension (&innermost_first)[kRank],
              CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  std::array<uint64_t, kRank> sizes, strides;
  std::array<uint32_t, kRank> box, steps;
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = innermost_first[i].size;
    strides[i] = innermost_first[i].stride * sizeof(Element);
    box[i] = innermost_first[i].box;
    steps[i] = 1;
  }
  constexpr auto kType = std::is_same_v<Element, float> ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  static const auto encoder =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUresult error =
      !encoder
          ? CUDA_ERROR_NOT_FOUND
          : encoder(map, kType, kRank, const_cast<void*>(base), sizes.data(), strides.data() + 1,
                    box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                    CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return error == CUDA_SUCCESS ? Status{} : explain(error, "making a TMA descriptor");
}

inline Status matrix_map(CUtensorMap* map, const void* data, uint64_t rows, uint64_t width,
                         uint32_t box_rows) {
  return encode(map, data, {{width, 1, kLine}, {rows, width, box_rows}});
}

// TMA clips only at a tensor's edge, but a tile's rows may end anywhere. So a row map describes the
// rows twice: coordinates (i, j, kEdge) mean row i + j − kEdge, and i is clipped at kEdge. The box
// at (kEdge − n, first + n, kEdge) then covers just the n rows from `first`.
//
// The last dimension supplies the −kEdge rows, by overflowing 64 bits. Moving the base back would
// be simpler, but the base must be mapped memory: TMA touches it for a box outside the tensor.
constexpr int kEdge = 1 << 30;

inline Status row_map(CUtensorMap* map, const void* data, uint64_t rows, uint64_t width,
                      uint64_t stride, uint32_t box_rows) {
  constexpr uint64_t kOverflowingStride = (uint64_t{1} << 63) / kEdge;  // × kEdge × 2 bytes = 2⁶⁴
  return encode(map, data,
                {{width, 1, kLine},
                 {kEdge, stride, box_rows},
                 {rows + 1, stride, 1},
                 {kEdge + 1, kOverflowingStride - stride, 1}});
}

// These move a line of each of `size` rows of a row map. A load pads the box with zeros.
__device__ __forceinline__ void load_rows(const CUtensorMap& map, void* box, int column, int first,
                                          int size, Barrier& full, uint64_t hint = kEvictNormal) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), hint, box, column,
                               kEdge - size, first + size, +kEdge);
}

// The rows land in both blocks of a cluster, and count on the barrier of each.
__device__ __forceinline__ void multicast_rows(const CUtensorMap& map, void* box, int column,
                                               int first, int size, Barrier& full) {
  cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), kBothBlocks,
                                         kEvictNormal, box, column, kEdge - size, first + size,
                                         +kEdge);
}

// CuTe's store takes no hint.
__device__ __forceinline__ void store_rows(const CUtensorMap& map, const void* box, int column,
                                           int first, int size, uint64_t hint = kEvictNormal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%2, %3, %4, %5}], [%1], %6;" ::"l"(&map),
      "r"(cute::cast_smem_ptr_to_uint(box)), "r"(column), "r"(kEdge - size), "r"(first + size),
      "r"(+kEdge), "l"(hint)
      : "memory");
}

// Stores a box of a stack of float32 matrices, or adds it to what is there.
__device__ __forceinline__ void store_floats(const CUtensorMap& map, const void* box, int column,
                                             int row, int matrix, bool adds) {
  if (adds) {
    cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, box, column, row, matrix);
  } else {
    cute::SM90_TMA_STORE_3D::copy(&map, box, column, row, matrix);
  }
}

__device__ __forceinline__ void load_bytes(void* target, const void* source, int bytes,
                                           Barrier& full, uint64_t hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&full)), "l"(hint)
      : "memory");
}

}  // namespace paddle_moe::sm90
