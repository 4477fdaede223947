#include "kernels/formats/unquantized/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"
#include "kernels/gemm/sm90/training_epilogue.cuh"

namespace paddle_moe::sm90 {

Status run_training_gemm(const GemmParams& params, const Gpu& gpu) {
  return with_half_type(params.out.dtype, [&](auto type) {
    using Format = HopperFormat<decltype(type), Unquantized>;
    return launch_gemm<Format, PreActivationEpilogue>("Hopper training GEMM", params, gpu);
  });
}

}  // namespace paddle_moe::sm90
