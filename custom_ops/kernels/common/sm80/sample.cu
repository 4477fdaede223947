// A kernel that is compiled for the same cards as the sm80 back end.
#include "kernels/common/launch.cuh"

namespace paddle_moe {
namespace {

__global__ void sample_kernel() {}

}  // namespace

int sm80_code_capability() {
  cudaFuncAttributes sample;
  if (cudaFuncGetAttributes(&sample, sample_kernel) == cudaSuccess) return sample.ptxVersion;
  cudaGetLastError();  // so that the next launch does not inherit it
  return 0;
}

}  // namespace paddle_moe
