// The driver's own functions. They are looked up at run time, so that the library also loads on
// machines with no driver.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include "kernels/common/target.h"

namespace paddle_moe {

// The function as CUDA 12.0 defines it, or null if there is no driver for this toolkit.
template <class Function>
Function driver_function(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
  return reinterpret_cast<Function>(found);
}

Status explain(CUresult error, const char* action);

}  // namespace paddle_moe
