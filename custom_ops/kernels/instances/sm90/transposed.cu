#include "kernels/formats/unquantized/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<Transposed>(const GemmParams&, const Gpu&);

}  // namespace paddle_moe::sm90
