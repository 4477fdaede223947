#include "kernels/gemm/backend.h"

#include <cstdlib>
#include <string_view>

#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/sm90/sm90.h"

namespace paddle_moe {
namespace {

std::string_view setting() {
  const char* value = std::getenv("PADDLE_MOE_BACKEND");
  return value && *value ? value : "auto";
}

}  // namespace

Status check_backend_setting() {
  if (setting() == "auto" || setting() == "portable") return {};
  return {"PADDLE_MOE_BACKEND must be auto or portable, got " + std::string(setting())};
}

bool allows_hopper(const Gpu& gpu) { return gpu.capability == 90 && setting() == "auto"; }

bool uses_hopper(const GemmParams& params, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) return allows_hopper(gpu) && sm90::can_run(params);
  return false;
}

Status run(const GemmParams& params, const Gpu& gpu) {
  if (Status status = check_backend_setting(); !status.ok()) return status;
  if constexpr (kBuiltForHopper) {
    if (uses_hopper(params, gpu)) return sm90::run(params, gpu);
  }
  return portable::run(params, gpu);
}

}  // namespace paddle_moe
