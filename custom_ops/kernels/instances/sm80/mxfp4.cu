#include "kernels/decode/sm80/kernel.cuh"
#include "kernels/formats/dequantizing_sm80.cuh"
#include "kernels/formats/mxfp4/fragments.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<Mxfp4>(const GemmParams&, const Gpu&);
template Status decode::run<Mxfp4>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm80
