// Shapes, and checks of arguments. Each failure reaches Python as a ValueError that names the
// argument.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include "kernels/common/dtype.h"
#include "paddle/phi/api/all.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace paddle_moe {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;
using DataTypes = std::vector<DataType>;

// An optional tensor that is left out is undefined, like this one.
inline const Tensor kAbsent{};

// Paddle ends each message with the file and line that threw it, which tell a user nothing.
[[noreturn]] inline void throw_value_error(const std::string& message) {
  using namespace ::common::enforce;  // Paddle 3 keeps its exception here, and Paddle 2.6 in phi.
  using namespace ::phi::enforce;
  try {
    PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
  } catch (EnforceNotMet& error) {
    // Static graphs read the long text, but set_error_str() changes only the short one.
    // They also drop a last line that has no line break.
    for (const std::string* text : {&error.error_str(), &error.simple_error_str()}) {
      *const_cast<std::string*>(text) = text->substr(0, text->rfind(" (at " __FILE__)) + "\n";
    }
    throw;
  }
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw_value_error(message.str());
}

inline std::string text(const Shape& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "[" + sizes + "]";
}

inline void check_dtype(const char* name, const Tensor& tensor,
                        std::initializer_list<DataType> allowed, const char* reason = "") {
  for (DataType dtype : allowed) {
    if (tensor.dtype() == dtype) return;
  }
  std::string names;
  for (DataType dtype : allowed) {
    const std::string next = phi::DataTypeToString(dtype);
    if (names != next) names += (names.empty() ? "" : " or ") + next;
  }
  refuse(name, " must be ", names, reason, ", got ", phi::DataTypeToString(tensor.dtype()));
}

inline bool is_float(DataType dtype) {
  return dtype == DataType::FLOAT32 || dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16;
}

inline void check_floats(const char* name, const Tensor& tensor) {
  check_dtype(name, tensor, {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16});
}

inline void check_integers(const char* name, const Tensor& tensor) {
  check_dtype(name, tensor, {DataType::INT32, DataType::INT64});
}

// Kernels use 32 bits for an index along one axis, and for a byte offset within a row.
constexpr int64_t kMaxWidth = 1 << 28;

// A shape of up to four axes. Checks use these and Tensor::dims(), because a Shape allocates.
struct Sizes {
  Sizes(std::initializer_list<int64_t> given) {
    for (int64_t size : given) sizes[rank++] = size;
  }

  Shape shape() const { return {sizes, sizes + rank}; }

  int64_t sizes[4];
  int rank = 0;
};

constexpr int kUnstacked = 0;  // the number of experts of a weight that has no axis for them

inline Sizes stacked(int experts, std::initializer_list<int64_t> matrix) {
  if (experts == kUnstacked) return matrix;
  Sizes stack{experts};
  for (int64_t size : matrix) stack.sizes[stack.rank++] = size;
  return stack;
}

inline bool has_shape(const Tensor& tensor, const Sizes& expected) {
  const auto& dims = tensor.dims();
  return std::equal(dims.Get(), dims.Get() + dims.size(), expected.sizes,
                    expected.sizes + expected.rank);
}

// The size of the last axis, or of the axis that lies `before` places before it.
inline int64_t last_size(const Tensor& tensor, int before = 0) {
  const auto& dims = tensor.dims();
  return dims[dims.size() - 1 - before];
}

// `layout` is how the docs write the shape, such as "[E, H, 2I]".
inline void check_weight_rank(const char* name, const Tensor& tensor, int rank,
                              const char* layout) {
  const auto& dims = tensor.dims();
  bool valid = dims.size() == rank;
  for (int i = 0; valid && i < rank; ++i) valid = dims[i] >= 1 && dims[i] <= kMaxWidth;
  if (!valid) {
    refuse(name, " must have shape ", layout, " with sizes from 1 to 2^28, got ",
           text(tensor.shape()));
  }
}

inline void check_shape(const char* name, const Tensor& tensor, const Shape& expected,
                        const char* layout) {
  if (tensor.shape() != expected) {
    refuse(name, " must have shape ", layout, " = ", text(expected), ", got ",
           text(tensor.shape()));
  }
}

inline void check_shape(const char* name, const Tensor& tensor, const Sizes& expected,
                        const char* layout) {
  if (!has_shape(tensor, expected)) check_shape(name, tensor, expected.shape(), layout);
}

inline void check_shape(const char* name, const Tensor& tensor,
                        std::initializer_list<int64_t> expected, const char* layout) {
  check_shape(name, tensor, Sizes(expected), layout);
}

inline void check_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    refuse(name, " must be from ", least, " to ", most, ", got ", value);
  }
}

// A tensor [..., width] seen as a matrix.
struct Matrix {
  int rows;
  int width;
};

inline Matrix check_matrix(const char* name, const Tensor& tensor) {
  const int64_t width = tensor.dims().size() > 0 ? last_size(tensor) : 0;
  if (width < 1 || width > kMaxWidth) {
    refuse(name, " must have a last axis of size 1 to 2^28, got shape ", text(tensor.shape()));
  }
  const int64_t rows = tensor.numel() / width;
  if (rows > INT32_MAX) refuse(name, " must have fewer than 2^31 rows, got ", rows);
  return {static_cast<int>(rows), static_cast<int>(width)};
}

// The same, for a tensor that must have `rank` axes.
inline Matrix check_rank(const char* name, const Tensor& tensor, int rank, const char* layout) {
  if (tensor.dims().size() != rank) {
    refuse(name, " must have shape ", layout, ", got ", text(tensor.shape()));
  }
  return check_matrix(name, tensor);
}

// Shape inference lets a wrong rank pass: the op refuses it when it runs.
inline int64_t axis(const Shape& shape, size_t index) {
  return index < shape.size() ? shape[index] : -1;
}

inline int64_t last_axis(const Shape& shape) { return axis(shape, shape.size() - 1); }

// In shape inference, −1 is a size that is not known yet.
inline int64_t times(int64_t a, int64_t b) { return a < 0 || b < 0 ? -1 : a * b; }

inline Shape with_last(Shape shape, int64_t size) {
  if (!shape.empty()) shape.back() = size;
  return shape;
}

}  // namespace paddle_moe
