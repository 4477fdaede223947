#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/fp8/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Fp8>(const GemmParams&, const Gpu&);
template Status decode::run<Fp8>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
