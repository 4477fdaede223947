#include "kernels/decode/sm80/kernel.cuh"
#include "kernels/formats/unquantized/sm80.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<Unquantized>(const GemmParams&, const Gpu&);
template Status decode::run<Unquantized>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm80
