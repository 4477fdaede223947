// How 16 adjacent lanes quantise one block of a row.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/quant/rows.h"

namespace paddle_moe {

constexpr int kLaneValues = 8;
constexpr int kBlockLanes = kScaleBlock / kLaneValues;

// The lane has `values` from `column` on, with zeros past the width. The whole warp must call this;
// lanes whose row is negative write nothing.
template <class T>
__device__ __forceinline__ void quantize_block(const Pack<T, kLaneValues>& values, Fp8Rows out,
                                               int64_t row, int column, int width) {
  float wide[kLaneValues], greatest = 0.f;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    wide[i] = values.values[i];
    greatest = fmaxf(greatest, fabsf(wide[i]));
  }
#pragma unroll
  for (int step = 1; step < kBlockLanes; step *= 2) {
    greatest = fmaxf(greatest, __shfl_xor_sync(kWholeWarp, greatest, step));
  }
  const float scale = fp8_scale(greatest), factor = __frcp_rn(scale);
  Pack<__nv_fp8x2_storage_t, kLaneValues / 2> bytes;
#pragma unroll
  for (int i = 0; i < kLaneValues / 2; ++i) {
    bytes.values[i] = __nv_cvt_float2_to_fp8x2({wide[2 * i] * factor, wide[2 * i + 1] * factor},
                                               __NV_SATFINITE, __NV_E4M3);
  }
  if (row < 0 || column >= fp8_width(width)) return;
  *reinterpret_cast<decltype(bytes)*>(out.values + row * fp8_width(width) + column) = bytes;
  if (column % kScaleBlock == 0) {
    out.scales[row * ceil_div(width, kScaleBlock) + column / kScaleBlock] = scale;
  }
}

// A lane's values for quantize_block().
template <class T>
__device__ __forceinline__ Pack<T, kLaneValues> read_lane_values(const T* row, int column,
                                                                 int width) {
  Pack<T, kLaneValues> pack;
  if (column + kLaneValues <= width && rows_aligned(row, 0)) {
    return *reinterpret_cast<const decltype(pack)*>(row + column);
  }
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    pack.values[i] = column + i < width ? row[column + i] : T(0.f);
  }
  return pack;
}

}  // namespace paddle_moe
