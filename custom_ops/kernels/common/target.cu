#include <set>

#include "kernels/common/launch.cuh"

namespace paddle_moe {

Status enter_gpu(int index, Gpu* gpu, int* previous) {
  thread_local Gpu known{nullptr, 0, 0, -1};  // asking again costs host time
  cudaError_t error = cudaGetDevice(previous);
  if (!error && *previous != index) error = cudaSetDevice(index);
  if (!error && known.index != index) {
    int major = 0, minor = 0, sms = 0;
    error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
    if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
    if (!error) error = cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, index);
    if (!error) known = {nullptr, 10 * major + minor, sms, index};
  }
  *gpu = known;
  return to_status(error, "selecting the GPU");
}

void leave_gpu(int index, int previous) {
  if (previous != index) cudaSetDevice(previous);
}

// Always the most, so that one launch never lowers the limit under another.
cudaError_t allow_all_shared_memory(const void* kernel, const Gpu& gpu) {
  thread_local std::set<std::pair<const void*, int>> allowed;  // asking again costs host time
  if (allowed.count({kernel, gpu.index})) return cudaSuccess;
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperSharedBytes);
  if (!error) allowed.insert({kernel, gpu.index});
  return error;
}

}  // namespace paddle_moe
