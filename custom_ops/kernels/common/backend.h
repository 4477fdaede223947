// The one choice of back end.
#pragma once

#include <cstdlib>
#include <string_view>

#include "kernels/common/arithmetic.h"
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

#ifdef PADDLE_MOE_WITH_SM80
constexpr bool kBuiltForSm80 = true;
#else
constexpr bool kBuiltForSm80 = false;
#endif

enum class Backend { kCpu, kPortable, kMixed, kSm80, kSm90 };

// The tuned back ends that have a kernel for a call's dtypes, sizes and alignment.
struct Candidates {
  bool sm90 = false;
  bool sm80 = false;
  bool mixed = false;
};

inline std::string_view backend_setting() {
  const char* value = std::getenv("PADDLE_MOE_BACKEND");
  return value && *value ? value : "auto";
}

// "sm86" means the sm80 kernels too, within the smaller shared memory of sm_86, sm_89 and sm_120.
inline bool forces_sm80(std::string_view setting) { return setting == "sm80" || setting == "sm86"; }

inline Status check_backend_setting(const Gpu& gpu) {
  const std::string setting(backend_setting());
  if (setting == "auto" || setting == "portable") return {};
  if (!forces_sm80(setting))
    return {"PADDLE_MOE_BACKEND must be auto, sm80, sm86 or portable, got " + setting};
  if (gpu.sm80_compiled_for) return {};
  return {"PADDLE_MOE_BACKEND is " + setting +
          ", but the op library has no sm80 kernels for this GPU: see `paddle-moe info`"};
}

// The back end of the calls that suit a tuned one, by the card, the build and PADDLE_MOE_BACKEND.
inline Backend tuned_backend(const Gpu& gpu) {
  const std::string_view setting = backend_setting();
  if (setting == "auto" && kBuiltForHopper && gpu.capability == 90) return Backend::kSm90;
  const bool allows_sm80 = setting == "auto" || forces_sm80(setting);
  return allows_sm80 && gpu.sm80_compiled_for ? Backend::kSm80 : Backend::kPortable;
}

// A block's share. A forced back end gets no more than the card that it is named after.
inline int usable_shared_bytes(const Gpu& gpu) {
  const std::string_view setting = backend_setting();
  if (!forces_sm80(setting)) return gpu.shared_bytes;
  return lesser(gpu.shared_bytes, (setting == "sm80" ? 163 : 99) * 1024);
}

// The fastest candidate that is allowed.
inline Backend pick_backend(const Target& target, Candidates candidates) {
  if (!target.gpu) return Backend::kCpu;
  const Backend tuned = tuned_backend(*target.gpu);
  if ((tuned == Backend::kSm90 && candidates.sm90) || (tuned == Backend::kSm80 && candidates.sm80))
    return tuned;
  return candidates.mixed && target.gpu->compiled_for >= 80 ? Backend::kMixed : Backend::kPortable;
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
