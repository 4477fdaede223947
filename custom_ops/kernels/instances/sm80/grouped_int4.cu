#include "kernels/decode/sm80/kernel.cuh"
#include "kernels/formats/grouped_int4/sm80.cuh"
#include "kernels/gemm/sm80/forward.cuh"

namespace paddle_moe::sm80 {

template Status run_gemm<GroupedInt4>(const GemmParams&, const Gpu&);
template Status decode::run<GroupedInt4>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm80
