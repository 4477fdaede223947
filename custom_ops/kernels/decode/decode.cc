#include "kernels/decode/sm90/decode.h"

#include "kernels/common/backend.h"
#include "kernels/formats/formats.h"

namespace paddle_moe {

bool suits(const DecodeParams& params, const Target& target) {
  if constexpr (kBuiltForHopper) {
    return target.gpu && pick_backend(target, {sm90::decode::can_run(params)}) == Backend::kSm90;
  }
  return false;
}

size_t scratch_bytes(const DecodeParams& params, const Target& target) {
  if constexpr (kBuiltForHopper) return sm90::decode::scratch_bytes(params, *target.gpu);
  return 0;
}

Status run(const DecodeParams& params, const Target& target) {
  if constexpr (kBuiltForHopper) {
    return with_format(params.routed.w_in.format, [&](auto format) {
      return sm90::decode::run<decltype(format)>(params, *target.gpu);
    });
  }
  return {"decode: the op library was built without its Hopper kernels"};
}

}  // namespace paddle_moe
