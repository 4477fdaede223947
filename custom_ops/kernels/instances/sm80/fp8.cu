#include "kernels/decode/sm80/kernel.cuh"
#include "kernels/formats/fp8/sm80.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<Fp8>(const GemmParams&, const Gpu&);
template Status decode::run<Fp8>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm80
