#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/integer/fragments.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Int8>(const GemmParams&, const Gpu&);
template Status decode::run<Int8>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
