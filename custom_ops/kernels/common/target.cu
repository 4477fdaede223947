#include <set>

#include "kernels/common/backend.h"
#include "kernels/common/driver.cuh"
#include "kernels/common/launch.cuh"

namespace paddle_moe {
namespace {

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::string release(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

bool has_context() {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get_current && get_current(&context) == CUDA_SUCCESS && context;
}

// It is compiled for the same cards as every kernel that all back ends use.
__global__ void sample_kernel() {}

cudaError_t describe(int index, Gpu* gpu) {
  int major = 0, minor = 0, sms = 0, shared = 0;
  cudaFuncAttributes sample;
  cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
  if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
  if (!error) error = cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, index);
  if (!error)
    error = cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  if (!error) error = cudaFuncGetAttributes(&sample, sample_kernel);
  if (error) return error;
  const bool overlaps = can_overlap_launches(sample.ptxVersion, CUDART_VERSION, driver_version());
  *gpu = {nullptr, 10 * major + minor, sms, index, sample.ptxVersion, overlaps, shared};
  if constexpr (kBuiltForSm80) gpu->sm80_compiled_for = sm80_code_capability();
  return cudaSuccess;
}

}  // namespace

std::atomic<LaunchObserver> launch_observer;

extern "C" [[gnu::visibility("default")]] void paddle_moe_observe_launches(
    LaunchObserver observer) {
  launch_observer = observer;
}

Status explain(cudaError_t error, const char* action) {
  cudaGetLastError();  // so that the next launch does not inherit it
  std::string message = std::string(action) + " failed with " + cudaGetErrorName(error) + ": " +
                        cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    message += ". The op library was built for another GPU: see `paddle-moe info`";
  } else if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion ||
             error == cudaErrorCallRequiresNewerDriver) {
    const int driver = driver_version();
    message += ". The op library was built with CUDA " + release(CUDART_VERSION) + ", but " +
               (driver ? "the NVIDIA driver supports only CUDA " + release(driver)
                       : "no NVIDIA driver was found") +
               ": see `paddle-moe info`";
  }
  return {message};
}

Status explain(CUresult error, const char* action) {
  const char* name = "an unknown error";
  if (const auto get_name = driver_function<PFN_cuGetErrorName_v6000>("cuGetErrorName")) {
    if (const char* known; get_name(error, &known) == CUDA_SUCCESS) name = known;
  }
  return {std::string(action) + " failed with " + name + " (" + std::to_string(error) + ")"};
}

// A new thread has no context, which the driver's own functions need. It has no device to go back
// to either: selecting device 0 would make a context on a card that the process may not be using.
Status enter_gpu(int index, Gpu* gpu, int* previous) {
  thread_local Gpu known{nullptr, 0, 0, -1};  // asking again costs host time
  const bool is_bound = has_context();
  *previous = index;
  cudaError_t error = is_bound ? cudaGetDevice(previous) : cudaSuccess;
  if (!error && (!is_bound || *previous != index)) error = cudaSetDevice(index);
  if (!error && known.index != index) error = describe(index, &known);
  *gpu = known;
  // The sm80 kernels may be from older code than the others, which waits for no launch.
  if (kBuiltForSm80 && known.sm80_compiled_for < 90 && tuned_backend(known) == Backend::kSm80)
    gpu->overlaps_launches = false;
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
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes);
  if (!error) allowed.insert({kernel, gpu.index});
  return error;
}

}  // namespace paddle_moe
