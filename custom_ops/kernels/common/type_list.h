// Lists of types, from which a run-time code picks one.
#pragma once

#include <type_traits>

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

template <class... Types>
struct TypeList {
  static constexpr int kSize = sizeof...(Types);
};

// Returns f(a value of the list's type number `index`), which the caller must have checked.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class First, class... Rest, class F>
MOE_HOST_DEVICE auto with_type_at(TypeList<First, Rest...>, int index, F&& f) {
  if constexpr (sizeof...(Rest) > 0) {
    if (index != 0) return with_type_at(TypeList<Rest...>{}, index - 1, f);
  }
  return f(First{});
}

}  // namespace paddle_moe
