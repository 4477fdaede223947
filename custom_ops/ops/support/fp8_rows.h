// Activations in FP8, as tensors.
#pragma once

#include "kernels/formats/quantized_rows.h"
#include "ops/support/device.h"

namespace paddle_moe {

// Paddle 2.6 has no FP8 dtype, so bytes stand in for it.
inline void check_e4m3(const char* name, const Tensor& values) {
  if (values.dtype() == DataType::UINT8) return;
  if (phi::DataTypeToString(values.dtype()) == "float8_e4m3fn") return;
  check_dtype(name, values, {DataType::UINT8}, " or float8_e4m3fn");
}

inline void check_scales(const Device& device, const char* name, const Tensor& scales,
                         const Sizes& shape, const char* layout,
                         DataType dtype = DataType::FLOAT32) {
  device.check_here(name, scales);
  check_dtype(name, scales, {dtype});
  check_shape(name, scales, shape, layout);
}

// Memory for at least one row, in one allocation.
struct Fp8Buffer {
  Fp8Buffer(const Device& device, int64_t count, int width) {
    const int64_t bytes = count * quantized_width(width),
                  scales = count * ceil_div(width, kScaleBlock);
    storage = device.empty({bytes + scales * int64_t{sizeof(float)}}, DataType::UINT8);
    rows.values = uint8s(storage);
    rows.scales = reinterpret_cast<float*>(rows.values + bytes);
  }

  Tensor storage;
  QuantizedRows rows;
};

}  // namespace paddle_moe
