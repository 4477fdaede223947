// How kernels are told about a stack of expert matrices, in any format.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.h"

namespace paddle_moe {

// The other codes are the places in formats.h's list.
enum class Format { kUnquantized };

// The integer that holds one code of the format F.
template <class F>
using Code = std::conditional_t<(F::kBits > 8), uint16_t, uint8_t>;

// A format may set this. It then quantises only bfloat16 weights, and takes no float16 x.
template <class F>
inline constexpr bool kIsForBfloat16 = false;

// A format may set these too. With the first, its scales have x's dtype.
template <class F>
inline constexpr bool kScalesFollowX = false;
template <class F>
inline constexpr bool kMayHaveZeroPoints = false;

// Similar formats share their kernels, which keeps the build short. This tells them apart.
struct alignas(4) Variant {
  uint8_t group_k = 0;  // the inputs that share a scale, if the kernels take several sizes
  bool has_zero_points = false;
  bool has_column_scales = false;  // in place of blocks; the epilogue applies them
  bool is_ue8m0 = false;           // The scales, and those of the rows, are powers of two.
};

struct Weights {
  const void* values = nullptr;   // [E,K,N] if unquantised, and otherwise in kernel order
  DType dtype = DType::kFloat32;  // of unquantised values
  bool transposed = false;        // unquantised values are [E,N,K]
  Format format = Format::kUnquantized;
  Variant variant = {};
  const void* scales = nullptr;

  MOE_HOST_DEVICE bool is_quantized() const { return format != Format::kUnquantized; }
};

inline Weights unquantized(Floats values, bool transposed = false) {
  return {values.data, values.dtype, transposed};
}

// One expert's matrix. A gated one has two halves of `shape_n` columns each: gate, then up.
struct MatrixShape {
  int shape_k;
  int shape_n;
  int halves;

  MOE_HOST_DEVICE int columns() const { return halves * shape_n; }
};

// The inputs that share a scale in quantised rows, and in most formats of weights.
constexpr int kScaleBlock = 128;

// Weights are converted and dequantised in slices of this many inputs of one column.
constexpr int kSliceK = 32;

// The axes of one expert's values or scales in kernel order.
struct Axes {
  int sizes[3];

  MOE_HOST_DEVICE int64_t count() const { return int64_t{sizes[0]} * sizes[1] * sizes[2]; }
};

}  // namespace paddle_moe
