#include "kernels/decode/sm90/kernel.cuh"

namespace paddle_moe::sm90::decode {

template Status launch_experts<half, Variant::kNarrow>(ExpertsParams&, const Gpu&);
template Status launch_experts<half, Variant::kWide>(ExpertsParams&, const Gpu&);
template Status launch_experts<half, Variant::kFp8>(ExpertsParams&, const Gpu&);
template Status launch_experts<half, Variant::kInt8>(ExpertsParams&, const Gpu&);
template Status launch_experts<half, Variant::kInt4>(ExpertsParams&, const Gpu&);

}  // namespace paddle_moe::sm90::decode
