// A thread takes an item.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/formats/conversions.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;

template <class Step>
__global__ __launch_bounds__(kThreads) void conversion_kernel(const Step step, int64_t items) {
  await_earlier_kernels();
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < items; i += stride) step(i);
}

}  // namespace

template <class Step>
Status run(const Conversion<Step>& conversion, const Gpu& gpu) {
  const int64_t items = conversion.step.items();
  const Grid grid{dim3(std::min<int64_t>(ceil_div(items, kThreads), INT32_MAX)), kThreads};
  return launch("converting a format", conversion_kernel<Step>, grid, gpu, conversion.step, items);
}

MOE_INSTANTIATE_CONVERSIONS(Gpu);

}  // namespace paddle_moe
