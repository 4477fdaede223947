#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/bf12/fragments.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Bf12>(const GemmParams&, const Gpu&);
template Status decode::run<Bf12>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
