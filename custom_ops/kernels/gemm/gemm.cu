// Chooses the GPU back end.
#include <cstdlib>
#include <string_view>

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/sm90/sm90.h"

namespace paddle_moe {

Status run(const GemmParams& params, const Gpu& gpu) {
  const char* setting = std::getenv("PADDLE_MOE_BACKEND");
  const std::string_view backend = setting && *setting ? setting : "auto";
  if (backend != "auto" && backend != "portable") {
    return {"PADDLE_MOE_BACKEND must be auto or portable, got " + std::string(backend)};
  }
#ifdef PADDLE_MOE_WITH_SM90
  if (backend == "auto" && gpu.capability == 90 && sm90::can_run(params)) {
    return sm90::run(params, gpu);
  }
#endif
  return portable::run(params, gpu);
}

}  // namespace paddle_moe
