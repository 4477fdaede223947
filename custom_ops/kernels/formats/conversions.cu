// A thread takes one call of a step.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/formats/conversion_steps.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;

template <class Step>
__global__ __launch_bounds__(kThreads) void conversion_kernel(const Step step, int64_t count) {
  await_earlier_kernels();
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += stride) step(i);
}

template <class Step>
Status for_each(const Step& step, int64_t count, const Gpu& gpu) {
  const Grid grid{dim3(std::min<int64_t>(ceil_div(count, kThreads), INT32_MAX)), kThreads};
  return launch("converting a format", conversion_kernel<Step>, grid, gpu, step, count);
}

}  // namespace

Status run(const ConversionParams& params, const Gpu& gpu) {
  return conversion::convert(
      params, [&](const auto& step, int64_t count) { return for_each(step, count, gpu); });
}

Status run(const TrimRowsParams& params, const Gpu& gpu) {
  return for_each(params, params.count(), gpu);
}

}  // namespace paddle_moe
