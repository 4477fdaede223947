#include "kernels/common/launch.cuh"

namespace paddle_moe {

Status enter_gpu(int index, Gpu* gpu, int* previous) {
  int major = 0, minor = 0;
  cudaError_t error = cudaGetDevice(previous);
  if (!error && *previous != index) error = cudaSetDevice(index);
  if (!error) error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
  if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
  if (!error) error = cudaDeviceGetAttribute(&gpu->sm_count, cudaDevAttrMultiProcessorCount, index);
  gpu->capability = 10 * major + minor;
  return to_status(error, "selecting the GPU");
}

void leave_gpu(int index, int previous) {
  if (previous != index) cudaSetDevice(previous);
}

}  // namespace paddle_moe
