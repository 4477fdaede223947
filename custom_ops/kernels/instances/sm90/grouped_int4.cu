#include "kernels/decode/sm90/kernel.cuh"
#include "kernels/formats/grouped_int4/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status run_gemm<GroupedInt4>(const GemmParams&, const Gpu&);
template Status decode::run<GroupedInt4>(const DecodeParams&, const Gpu&);

}  // namespace paddle_moe::sm90
