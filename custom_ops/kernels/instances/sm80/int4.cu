#include "kernels/decode/sm80/kernel.cuh"
#include "kernels/formats/dequantizing_sm80.cuh"
#include "kernels/formats/integer/fragments.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<Int4>(const GemmParams&, const Gpu&);
template Status decode::run<Int4>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm80
