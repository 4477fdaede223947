#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/unquantized/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Unquantized>(const GemmParams&, const Gpu&);
template Status decode::run<Unquantized>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
