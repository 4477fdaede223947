#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {

template Status launch_gemm<bfloat16, false, Format::kFp8>(const KernelParams&, int, const Gpu&);

}  // namespace paddle_moe::sm90
