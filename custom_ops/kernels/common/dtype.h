// Element types, and arrays whose type is known only at run time.
#pragma once

#include <cstdint>

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

// FP8 is for rows/, and for x in a GEMM on FP8 weights.
enum class DType { kFloat32, kFloat16, kBfloat16, kFloat8E4m3, kFloat8E5m2 };

MOE_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat8E4m3 || dtype == DType::kFloat8E5m2) return 1;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// Floating-point input. An optional one that is absent has no data.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct MutableFloats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// int32 or int64 input.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = false;

  MOE_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  MOE_HOST_DEVICE Integers from(int64_t i) const {
    return {static_cast<const char*>(data) + i * (is_int64 ? 8 : 4), is_int64};
  }
};

// Optional input of bools or of any integers, with an entry for each token. Zero marks padding.
struct Mask {
  const void* data = nullptr;
  int entry_bytes = 0;

  MOE_HOST_DEVICE bool is_padding(int64_t token) const {
    if (!data) return false;
    if (entry_bytes == 8) return !static_cast<const uint64_t*>(data)[token];
    if (entry_bytes == 4) return !static_cast<const uint32_t*>(data)[token];
    if (entry_bytes == 2) return !static_cast<const uint16_t*>(data)[token];
    return !static_cast<const uint8_t*>(data)[token];
  }

  // The entries from `token` on.
  MOE_HOST_DEVICE Mask from(int64_t token) const {
    return {static_cast<const char*>(data) + token * entry_bytes, entry_bytes};
  }
};

constexpr int kCacheLineBytes = 128;

struct Bytes {
  const void* data = nullptr;
  int size = 0;
};

// Whether every row of a matrix starts on a 16-byte boundary.
MOE_HOST_DEVICE bool rows_aligned(const void* data, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(data) | row_bytes) % 16 == 0;
}

}  // namespace paddle_moe
