// with_half_type() and with_type() for the kernels of one format. They compile no kernel for a type
// of x that the format does not take.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/target.h"
#include "kernels/formats/weights.h"

namespace paddle_moe {

template <class Format, class F>
Status with_half_type_for(DType dtype, F&& f) {
  if constexpr (kIsForBfloat16<Format>) {
    return dtype == DType::kBfloat16 ? f(bfloat16{}) : Status{"this format takes no float16 x"};
  } else {
    return with_half_type(dtype, f);
  }
}

template <class Format, class F>
Status with_type_for(DType dtype, F&& f) {
  return dtype == DType::kFloat32 ? f(float{}) : with_half_type_for<Format>(dtype, f);
}

}  // namespace paddle_moe
