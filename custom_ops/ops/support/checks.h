// Argument checks. Each failure reaches Python as a ValueError that names the argument.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include "kernels/common/dtype.h"
#include "paddle/phi/api/all.h"
#include "paddle/phi/core/enforce.h"

namespace paddle_moe {

using paddle::DataType;
using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using OptionalShape = paddle::optional<Shape>;
using OptionalDataType = paddle::optional<DataType>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message.str()));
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

inline void check_floats(const char* name, const Tensor& tensor) {
  check_dtype(name, tensor, {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16});
}

inline void check_integers(const char* name, const Tensor& tensor) {
  check_dtype(name, tensor, {DataType::INT32, DataType::INT64});
}

// Kernels index with 32 bits along any one axis, and compute byte offsets within a row in them.
constexpr int64_t kMaxWidth = 1 << 28;

// `layout` is how the docs write the shape, such as "[E, H, 2I]".
inline void check_weight_rank(const char* name, const Tensor& tensor, size_t rank,
                              const char* layout) {
  const Shape shape = tensor.shape();
  bool valid = shape.size() == rank;
  for (int64_t size : shape) valid = valid && size >= 1 && size <= kMaxWidth;
  if (!valid) {
    refuse(name, " must have shape ", layout, " with sizes from 1 to 2^28, got ", text(shape));
  }
}

inline void check_shape(const char* name, const Tensor& tensor, const Shape& expected,
                        const char* layout) {
  if (tensor.shape() != expected) {
    refuse(name, " must have shape ", layout, " = ", text(expected), ", got ",
           text(tensor.shape()));
  }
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
  const Shape shape = tensor.shape();
  if (shape.empty() || shape.back() < 1 || shape.back() > kMaxWidth) {
    refuse(name, " must have a last axis of size 1 to 2^28, got shape ", text(shape));
  }
  const int64_t rows = tensor.numel() / shape.back();
  if (rows > INT32_MAX) refuse(name, " must have fewer than 2^31 rows, got ", rows);
  return {static_cast<int>(rows), static_cast<int>(shape.back())};
}

// The same, for a tensor that must have `rank` axes.
inline Matrix check_rank(const char* name, const Tensor& tensor, size_t rank, const char* layout) {
  if (tensor.shape().size() != rank) {
    refuse(name, " must have shape ", layout, ", got ", text(tensor.shape()));
  }
  return check_matrix(name, tensor);
}

// Shape inference lets a wrong rank pass: the op refuses it when it runs.
inline int64_t axis(const Shape& shape, size_t index) {
  return index < shape.size() ? shape[index] : -1;
}

inline int64_t product(int64_t a, int64_t b) { return a < 0 || b < 0 ? -1 : a * b; }

inline Shape with_last(Shape shape, int64_t size) {
  if (!shape.empty()) shape.back() = size;
  return shape;
}

// Options travel in lists that later releases may extend, so a list may be shorter than today's.
template <class T>
T option(const std::vector<T>& options, size_t index, T fallback) {
  return index < options.size() ? options[index] : fallback;
}

}  // namespace paddle_moe
