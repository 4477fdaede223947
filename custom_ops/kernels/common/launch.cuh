// Kernel launches. On Hopper each may start while the one before it drains (programmatic dependent
// launch), so every kernel calls await_earlier_kernels() before it writes global memory, or reads
// what may still be written. For the same reason no kernel uses __restrict__ or __ldg: nvcc moves
// such loads above the wait.
//
// A kernel with `starts_early` waits in a few threads only, and works beside the launch before. Its
// caller vouches that the two share no memory that either writes, freed tensors included. All that
// came before that launch must have ended, so that launch must let the next start only after its
// own wait. Another thread's launch may come between the two, and free its scratch. So the caller
// allocates what both write before it launches the first.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "kernels/common/target.h"

namespace paddle_moe {

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kHopperSharedBytes = 227 * 1024;

Status explain(cudaError_t error, const char* action);

inline Status to_status(cudaError_t error, const char* action) {
  return error == cudaSuccess ? Status{} : explain(error, action);
}

cudaError_t allow_all_shared_memory(const void* kernel, const Gpu& gpu);

// Tests set this, to learn which kernels a call takes. It gets the name of each launch.
using LaunchObserver = void (*)(const char* name);
extern std::atomic<LaunchObserver> launch_observer;

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 0;  // blocks along x, if the kernel uses a cluster
};

template <class... Params>
Status launch(const char* name, void (*kernel)(Params...), Grid grid, const Gpu& gpu,
              const Params&... params) {
  if (const LaunchObserver observe = launch_observer) observe(name);
  if (grid.shared_bytes > 48 * 1024) {
    const cudaError_t error = allow_all_shared_memory(reinterpret_cast<const void*>(kernel), gpu);
    if (error) return to_status(error, name);
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (gpu.overlaps_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const auto stream = static_cast<cudaStream_t>(gpu.stream);
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), grid.shared_bytes,
                                  stream,      attributes,         count};
  return to_status(cudaLaunchKernelEx(&config, kernel, params...), name);
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_next_kernel_start();
}

}  // namespace paddle_moe
