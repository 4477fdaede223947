// The device's side of dtype.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/common/dtype.h"

namespace paddle_moe {

using half = __half;
using bfloat16 = __nv_bfloat16;

// Calls f with a value of the type that `dtype` names.
template <class F>
auto with_type(DType dtype, F&& f) {
  if (dtype == DType::kFloat16) return f(half{});
  if (dtype == DType::kBfloat16) return f(bfloat16{});
  return f(float{});
}

// The same for float16 and bfloat16 alone.
template <class F>
auto with_half_type(DType dtype, F&& f) {
  return dtype == DType::kFloat16 ? f(half{}) : f(bfloat16{});
}

// The same with FP8, whose conversions saturate.
template <class F>
auto with_row_type(DType dtype, F&& f) {
  if (dtype == DType::kFloat8E4m3) return f(__nv_fp8_e4m3{});
  if (dtype == DType::kFloat8E5m2) return f(__nv_fp8_e5m2{});
  return with_type(dtype, f);
}

// For small operands, whose type is not worth a template parameter.
__device__ __forceinline__ float load(Floats array, int64_t i) {
  if (array.dtype == DType::kFloat16) return static_cast<const half*>(array.data)[i];
  if (array.dtype == DType::kBfloat16) return static_cast<const bfloat16*>(array.data)[i];
  return static_cast<const float*>(array.data)[i];
}

__device__ __forceinline__ void store(MutableFloats array, int64_t i, float value) {
  if (array.dtype == DType::kFloat16) {
    static_cast<half*>(array.data)[i] = value;
  } else if (array.dtype == DType::kBfloat16) {
    static_cast<bfloat16*>(array.data)[i] = value;
  } else {
    static_cast<float*>(array.data)[i] = value;
  }
}

// Only float32 is added to.
__device__ __forceinline__ void store_or_add(MutableFloats array, int64_t i, float value,
                                             bool adds) {
  store(array, i, adds ? value + static_cast<float*>(array.data)[i] : value);
}

// kSize elements that move in as few instructions as possible.
template <class T, int kSize>
struct alignas(lesser<size_t>(sizeof(T) * kSize, 16)) Pack {
  T values[kSize];
};

}  // namespace paddle_moe
