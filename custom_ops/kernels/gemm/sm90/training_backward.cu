#include "kernels/formats/unquantized/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"
#include "kernels/gemm/sm90/training_epilogue.cuh"

namespace paddle_moe::sm90 {

Status run_intermediate_grad(const IntermediateGradParams& params, const Gpu& gpu) {
  return with_half_type(params.gemm.out.dtype, [&](auto type) {
    using Format = HopperFormat<decltype(type), Transposed>;
    return launch_gemm<Format, ActivationGradEpilogue>("Hopper backward GEMM", params, gpu);
  });
}

}  // namespace paddle_moe::sm90
