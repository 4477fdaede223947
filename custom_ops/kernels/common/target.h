// Where a kernel runs. Each kernel is an overload `Status run(const Params&, const Cpu& or Gpu&)`.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

namespace paddle_moe {

struct [[nodiscard]] Status {
  std::string error;  // empty on success
  bool ok() const { return error.empty(); }
};

inline Status first_failure(std::initializer_list<Status> statuses) {
  for (const Status& status : statuses) {
    if (!status.ok()) return status;
  }
  return {};
}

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
  int compiled_for;         // the capability of the code that runs, which may be older PTX
  bool overlaps_launches;   // see launch.cuh
  int shared_bytes;         // the most that a block may have
  int sm80_compiled_for;    // like compiled_for, of the sm80 kernels; 0 if none can run
  bool is_batch_invariant;  // No order of sums may depend on the other tokens of the call.
};

// Either of the two, for kernels that have several back ends.
struct Target {
  Target(const Cpu& host) : cpu(host) {}
  Target(const Gpu& card) : gpu(&card) {}

  Cpu cpu{};
  const Gpu* gpu = nullptr;
};

// CUDA graphs capture overlapped launches only since 12.3. Code for an older card does not wait for
// the launch before, so it must not overlap either. Versions are as CUDA numbers them.
constexpr bool can_overlap_launches(int compiled_for, int toolkit, int driver) {
  return compiled_for >= 90 && toolkit >= 12030 && driver >= 12030;
}

// Gpu::sm80_compiled_for, of the current device.
int sm80_code_capability();

// Makes `index` the current device and describes it. `previous` gets the device to go back to.
Status enter_gpu(int index, Gpu* gpu, int* previous);
void leave_gpu(int index, int previous);

}  // namespace paddle_moe
