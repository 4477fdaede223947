#include "kernels/decode/sm90/decode.h"

#include "kernels/common/backend.h"

namespace paddle_moe {

bool suits(const DecodeParams& params, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) return sm90::suits(params) && allows_hopper(gpu);
  return false;
}

size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) return sm90::scratch_bytes(params, gpu);
  return 0;
}

Status run(const DecodeParams& params, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) return sm90::run(params, gpu);
  return {"decode: the op library was built without its Hopper kernels"};
}

}  // namespace paddle_moe
