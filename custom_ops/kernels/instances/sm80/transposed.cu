#include "kernels/formats/unquantized/sm80.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<Transposed>(const GemmParams&, const Gpu&);

}  // namespace paddle_moe::sm80
