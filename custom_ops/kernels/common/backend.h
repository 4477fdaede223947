// The one choice of back end.
#pragma once

#include <cstdlib>
#include <string_view>

#include "kernels/common/target.h"

namespace paddle_moe {

#ifdef PADDLE_MOE_WITH_CUDA
constexpr bool kBuiltForGpu = true;
#else
constexpr bool kBuiltForGpu = false;
#endif

#ifdef PADDLE_MOE_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

enum class Backend { kCpu, kPortable, kSm80, kSm90 };

// The tuned back ends that have a kernel for a call's dtypes, sizes and alignment.
struct Candidates {
  bool sm90 = false;
  bool sm80 = false;
};

inline std::string_view backend_setting() {
  const char* value = std::getenv("PADDLE_MOE_BACKEND");
  return value && *value ? value : "auto";
}

inline Status check_backend_setting() {
  const std::string_view setting = backend_setting();
  if (setting == "auto" || setting == "portable") return {};
  return {"PADDLE_MOE_BACKEND must be auto or portable, got " + std::string(setting)};
}

// The fastest candidate that the card, the build and PADDLE_MOE_BACKEND allow.
inline Backend pick_backend(const Target& target, Candidates candidates) {
  const Gpu* gpu = target.gpu;
  if (!gpu) return Backend::kCpu;
  if (candidates.sm90 && kBuiltForHopper && gpu->capability == 90 && backend_setting() == "auto")
    return Backend::kSm90;
  return candidates.sm80 && gpu->compiled_for >= 80 ? Backend::kSm80 : Backend::kPortable;
}

// Whether a call that suits the Hopper kernels will get them.
bool allows_hopper(const Target& target);

// For a kernel that has one overload of run() for the CPU and one for all GPUs.
template <class Params>
Status run_on(const Target& target, const Params& params) {
  if constexpr (kBuiltForGpu) {
    if (target.gpu) return run(params, *target.gpu);
  }
  return run(params, target.cpu);
}

}  // namespace paddle_moe
