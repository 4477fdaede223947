#include "kernels/common/backend.h"

#include <cstdlib>
#include <string_view>

#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/sm80/mixed.h"
#include "kernels/gemm/sm90/sm90.h"

namespace paddle_moe {
namespace {

std::string_view setting() {
  const char* value = std::getenv("PADDLE_MOE_BACKEND");
  return value && *value ? value : "auto";
}

}  // namespace

bool allows_hopper(const Gpu& gpu) {
  return kBuiltForHopper && gpu.capability == 90 && setting() == "auto";
}

Status run(const GemmParams& params, const Gpu& gpu) {
  if (setting() != "auto" && setting() != "portable") {
    return {"PADDLE_MOE_BACKEND must be auto or portable, got " + std::string(setting())};
  }
  if constexpr (kBuiltForHopper) {
    if (allows_hopper(gpu) && sm90::can_run(params)) return sm90::run(params, gpu);
  }
  if (mixed::can_run(params, gpu)) return mixed::run(params, gpu);
  const Status status = portable::run(params, gpu);
  if (!status.ok() || !params.quantized_out.values) return status;
  const Floats out{params.out.data, params.out.dtype};
  return run(QuantizeRowsParams{out, params.quantized_out, params.segments.rows, params.shape_n},
             gpu);
}

}  // namespace paddle_moe
