// How eight adjacent lanes quantise one block of a row.
#pragma once

#include <type_traits>

#include "kernels/common/codecs.h"
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/formats/quantized_rows.h"

namespace paddle_moe {

constexpr int kLaneValues = 16;
constexpr int kBlockLanes = kScaleBlock / kLaneValues;

template <class T>
struct LaneValues {
  Pack<T, 8> eights[2];

  // From `column` on, with zeros past the width.
  __device__ __forceinline__ static LaneValues read(const T* row, int column, int width) {
    LaneValues read;
#pragma unroll
    for (Pack<T, 8>& eight : read.eights) {
      if (column + 8 <= width && rows_aligned(row, 0)) {
        eight = *reinterpret_cast<const Pack<T, 8>*>(row + column);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) eight.values[i] = column + i < width ? row[column + i] : T(0.f);
      }
      column += 8;
    }
    return read;
  }

  __device__ __forceinline__ float operator[](int i) const { return eights[i / 8].values[i % 8]; }
};

// 1 / x correctly rounded, for x and 1 / x normal. __frcp_rn adds a branch for the other cases.
__device__ __forceinline__ float reciprocal(float x) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return fmaf(guess, fmaf(-x, guess, 1.f), guess);
}

// Before sm_89 there is no instruction for this, and CUDA's stand-in works on doubles.
__device__ __forceinline__ uint32_t e4m3_word(float4 values) {
#if __CUDA_ARCH__ >= 890
  return __nv_fp8x4_e4m3(values).__x;
#else
  using codec::E4m3;
  return E4m3::narrow(values.x) | E4m3::narrow(values.y) << 8 | E4m3::narrow(values.z) << 16 |
         uint32_t{E4m3::narrow(values.w)} << 24;
#endif
}

// A lane's part of a quantised block.
struct QuantizedLane {
  uint4 codes;
  float scale;

  // The lane has the values from `column` on. It writes nothing if its row is negative.
  __device__ __forceinline__ void write(const QuantizedRows& out, int row, int column,
                                        int width) const {
    const unsigned padded = (width + 15u) / 16 * 16;
    if (row >= 0 && column < width)
      *reinterpret_cast<uint4*>(out.values + uint64_t(unsigned(row)) * padded + column) = codes;
    if (row >= 0 && column < width && threadIdx.x % kBlockLanes == 0)
      out.scales.at(row, unsigned(column) / kScaleBlock) = scale;
  }
};

// The whole warp must call this.
template <class T>
__device__ __forceinline__ QuantizedLane quantize_block(const LaneValues<T>& values,
                                                        bool is_ue8m0) {
  float greatest = 0.f;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) greatest = fmaxf(greatest, fabsf(values[i]));
#pragma unroll
  for (int step = 1; step < kBlockLanes; step *= 2) {
    greatest = fmaxf(greatest, __shfl_xor_sync(kWholeWarp, greatest, step));
  }
  const float scale = row_scale_for(greatest, is_ue8m0), factor = reciprocal(scale);
  uint32_t words[kLaneValues / 4];
#pragma unroll
  for (int i = 0; i < kLaneValues; i += 4) {
    words[i / 4] = e4m3_word({values[i] * factor, values[i + 1] * factor, values[i + 2] * factor,
                              values[i + 3] * factor});
  }
  return {{words[0], words[1], words[2], words[3]}, scale};
}

}  // namespace paddle_moe
