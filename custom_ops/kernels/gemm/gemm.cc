// Sends each GEMM to its back end.
#include "kernels/common/backend.h"
#include "kernels/gemm/backends.h"

namespace paddle_moe {
namespace {

using GpuGemm = Status (*)(const GemmParams&, const Gpu&);

template <class F>
GpuGemm with_layout(const Weights& w, F&& f) {
  return !w.is_quantized() && w.transposed ? f(Transposed{}) : with_format(w.format, f);
}

GpuGemm gemm_of(Backend backend, const GemmParams& p) {
  if constexpr (kBuiltForHopper) {
    if (backend == Backend::kSm90) {
      if (p.pre_activation) return sm90::run_training_gemm;
      return with_layout(p.w, [](auto f) -> GpuGemm { return sm90::run_gemm<decltype(f)>; });
    }
  }
  if constexpr (kBuiltForSm80) {
    if (backend == Backend::kSm80)
      return with_layout(p.w, [](auto f) -> GpuGemm { return sm80::run_gemm<decltype(f)>; });
  }
  if constexpr (kBuiltForGpu) {
    if (backend == Backend::kMixed) return mixed::run_gemm;
    return p.w.is_quantized() ? portable::run_quantized_gemm : portable::run_gemm;
  }
  return nullptr;
}

}  // namespace

bool allows_hopper(const Target& target) { return pick_backend(target, {true}) == Backend::kSm90; }

Status run(const GemmParams& p, const Target& target) {
  const Backend backend =
      pick_backend(target, {suits_tuned(p), sm80::can_run(p), mixed::can_run(p)});
  if (target.gpu && backend != Backend::kSm90) {
    if (const Status status = check_backend_setting(*target.gpu); !status.ok()) return status;
  }
  const Status status =
      target.gpu ? gemm_of(backend, p)(p, *target.gpu) : cpu::run_gemm(p, target.cpu);
  // Only Hopper's epilogue quantises its own output.
  if (!status.ok() || !p.quantized_out.values || backend == Backend::kSm90) return status;
  const Floats out{p.out.data, p.out.dtype};
  return run_on(target, QuantizeRowsParams{out, p.quantized_out, p.segments.rows, p.shape_n});
}

Status run(const ProjectionParams& p, const Target& target) {
  if constexpr (kBuiltForGpu) {
    if (target.gpu && low_rank::runs_on(*target.gpu) && suits_tuned(p.gemm))
      return low_rank::run_projection(p.gemm, *target.gpu);
    if (target.gpu) return portable::run_gemm(p.gemm, *target.gpu);
  }
  return cpu::run_gemm(p.gemm, target.cpu);
}

Status run(const AdapterGradParams& p, const Target& target) {
  const bool projects = p.projection.segments.rows > 0;
  if constexpr (kBuiltForGpu) {
    if (target.gpu && low_rank::runs_on(*target.gpu) && suits_tuned(p.grad) &&
        (!projects || suits_tuned(p.projection)))
      return low_rank::run_adapter_grad(p, *target.gpu);
  }
  const Status status = projects ? run(ProjectionParams{p.projection}, target) : Status{};
  return status.ok() ? run_on(target, p.grad) : status;
}

Status run(const IntermediateGradParams& p, const Target& target) {
  const bool is_tuned = suits_tuned(p);
  [[maybe_unused]] const Backend backend = pick_backend(target, {is_tuned, is_tuned});
  if constexpr (kBuiltForHopper) {
    if (backend == Backend::kSm90) return sm90::run_intermediate_grad(p, *target.gpu);
  }
  if constexpr (kBuiltForSm80) {
    if (backend == Backend::kSm80) return sm80::run_intermediate_grad(p, *target.gpu);
  }
  const Status status = run(p.gemm, target);
  return status.ok() ? run_on(target, p.through) : status;
}

}  // namespace paddle_moe
