// Where a kernel runs. Each kernel is an overload `Status run(const Params&, const Cpu& or Gpu&)`.
#pragma once

#include <cstdint>
#include <string>

namespace paddle_moe {

struct [[nodiscard]] Status {
  std::string error;  // empty on success
  bool ok() const { return error.empty(); }
};

struct Cpu {
  // The host framework's BLAS: c [m,n] = a [m,k] · b, with b [k,n], or [n,k] if trans_b.
  void (*matmul)(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k,
                 bool trans_b);
};

struct Gpu {
  void* stream;    // a cudaStream_t of the current device
  int capability;  // 90 for Hopper
  int sm_count;
  int index;
};

// Makes `index` the current device and describes it; `previous` gets the one it replaces.
Status enter_gpu(int index, Gpu* gpu, int* previous);
void leave_gpu(int index, int previous);

}  // namespace paddle_moe
