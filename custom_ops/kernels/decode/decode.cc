// Sends each call with few tokens to its back end.
#include "kernels/decode/backends.h"
#include "kernels/formats/formats.h"

namespace paddle_moe {

bool suits(const DecodeParams& params, const Target& target) {
  if constexpr (kBuiltForHopper || kBuiltForSm80) {
    if (!target.gpu) return false;
    const Backend backend = tuned_backend(*target.gpu);
    // Only Hopper's kernel can sum as the grouped GEMMs do, and none as the gate's GEMM does.
    if (target.gpu->is_batch_invariant && (backend != Backend::kSm90 || params.shared_gate.data))
      return false;
    return backend != Backend::kPortable && decode::can_run(params);
  }
  return false;
}

size_t scratch_bytes(const DecodeParams& params, const Target& target) {
  if constexpr (kBuiltForHopper || kBuiltForSm80)
    return decode::scratch_bytes(params, *target.gpu, tuned_backend(*target.gpu));
  return 0;
}

Status run(const DecodeParams& params, const Target& target) {
  const Backend backend = tuned_backend(*target.gpu);
  return with_format(params.routed.w_in.format, [&](auto format) -> Status {
    using F = decltype(format);
    if constexpr (kBuiltForHopper) {
      if (backend == Backend::kSm90) return sm90::decode::run<F>(params, *target.gpu);
    }
    if constexpr (kBuiltForSm80) {
      if (backend == Backend::kSm80) return sm80::decode::run<F>(params, *target.gpu);
    }
    return {"decode: the op library has no kernel for this GPU"};
  });
}

}  // namespace paddle_moe
