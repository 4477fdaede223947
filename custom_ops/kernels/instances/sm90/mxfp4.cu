#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/mxfp4/fragments.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Mxfp4>(const GemmParams&, const Gpu&);
template Status decode::run<Mxfp4>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
