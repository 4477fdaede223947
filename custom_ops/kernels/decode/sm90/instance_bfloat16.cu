#include "kernels/decode/sm90/kernel.cuh"

namespace paddle_moe::sm90::decode {

template Status launch_experts<bfloat16, Variant::kNarrow>(ExpertsParams&, const Gpu&);
template Status launch_experts<bfloat16, Variant::kWide>(ExpertsParams&, const Gpu&);
template Status launch_experts<bfloat16, Variant::kFp8>(ExpertsParams&, const Gpu&);
template Status launch_experts<bfloat16, Variant::kInt8>(ExpertsParams&, const Gpu&);
template Status launch_experts<bfloat16, Variant::kInt4>(ExpertsParams&, const Gpu&);

}  // namespace paddle_moe::sm90::decode
