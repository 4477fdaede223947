// The device on which one call runs: its checks, allocations and launches.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "binding/checks.h"
#include "kernels/common/backend.h"
#include "kernels/cpu/matmul.h"
#include "paddle/phi/common/memory_utils.h"

// Paddle exports this but has no header for it.
namespace paddle::experimental {
[[gnu::weak]] phi::DenseTensor* SetKernelOutput(Tensor* output);
}

namespace paddle_moe {

inline DType kernel_dtype(DataType dtype) {
  if (dtype == DataType::FLOAT16) return DType::kFloat16;
  return dtype == DataType::BFLOAT16 ? DType::kBfloat16 : DType::kFloat32;
}

// Paddle may refuse to give the address of an empty tensor.
inline void* address(const Tensor& t) { return t.numel() ? const_cast<void*>(t.data()) : nullptr; }
inline int32_t* int32s(const Tensor& t) { return static_cast<int32_t*>(address(t)); }
inline uint8_t* uint8s(const Tensor& t) { return static_cast<uint8_t*>(address(t)); }
inline float* float32s(const Tensor& t) { return static_cast<float*>(address(t)); }
inline int64_t* int64s(const Tensor& t) { return static_cast<int64_t*>(address(t)); }
inline Floats floats(const Tensor& t) {
  return t.defined() ? Floats{address(t), kernel_dtype(t.dtype())} : Floats{};
}
inline MutableFloats writable(const Tensor& t) { return {address(t), kernel_dtype(t.dtype())}; }
inline Integers integers(const Tensor& t) { return {address(t), t.dtype() == DataType::INT64}; }

// Waits for the GPU if the tensor is there.
inline Tensor on_host(const Tensor& t) {
  return t.is_cpu() || t.numel() == 0 ? t : t.copy_to(phi::CPUPlace(), true);
}

inline void check(const Status& status) {
  if (!status.ok()) refuse(status.error);
}

// Whether to wait for the GPU and raise on faults that only it can see.
inline bool checks_device_faults() {
  const char* setting = std::getenv("PADDLE_MOE_CHECK");
  return setting && *setting && std::string(setting) != "0";
}

inline void paddle_matmul(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k,
                          bool trans_b) {
  const auto view = [](const float* data, const Shape& shape) {
    return paddle::from_blob(const_cast<float*>(data), shape, DataType::FLOAT32,
                             phi::DataLayout::NCHW, phi::CPUPlace());
  };
  const Tensor product = paddle::experimental::matmul(
      view(a, {m, k}), view(b, trans_b ? Shape{n, k} : Shape{k, n}), false, trans_b);
  std::copy_n(product.data<float>(), m * n, c);
}

// A dense tensor whose shape, dtype and memory are yet to be set. We must never construct one: its
// size depends on the flags that Paddle was built with.
inline Tensor blank_tensor() {
  if (!paddle::experimental::SetKernelOutput) return paddle::empty({0});  // microseconds slower
  Tensor tensor;
  paddle::experimental::SetKernelOutput(&tensor);
  return tensor;
}

// Allocates from one stream's pool. paddle::empty takes the default stream's pool even under a
// stream_guard, so one stream could get scratch that another has freed but is still using.
class StreamAllocator : public phi::Allocator {
 public:
  StreamAllocator(const phi::Place& place, void* stream)
      : place_(place), stream_(reinterpret_cast<phi::StreamId>(stream)) {}

  AllocationPtr Allocate(size_t bytes) override {
    if (place_.GetType() != phi::AllocationType::GPU)
      return phi::memory_utils::Alloc(place_, bytes);
    return phi::memory_utils::Alloc(phi::GPUPlace(place_.GetDeviceId()), bytes, stream_);
  }

 private:
  const phi::Place& place_;
  phi::Stream stream_;
};

void* stream_of(const Tensor& tensor);  // in stream.cc

class Device {
 public:
  // The device of `tensor`, which is made current for as long as this lives.
  Device(const char* name, const Tensor& tensor, bool is_batch_invariant = false)
      : name_(name), place_(place_of(name, tensor)), is_batch_invariant_(is_batch_invariant) {
    if (place_.GetType() == phi::AllocationType::CPU) return;
    if constexpr (kBuiltForGpu) {
      if (is_gpu()) {
        check(enter_gpu(place_.GetDeviceId(), &gpu_, &previous_gpu_));
        gpu_.stream = stream_of(tensor), gpu_.is_batch_invariant = is_batch_invariant;
        return;
      }
    }
    refuse(name, " must be on the CPU or on a GPU that the op library was built for, got ", place_,
           ": see `paddle-moe info`");
  }

  ~Device() {
    if constexpr (kBuiltForGpu) {
      if (is_gpu()) leave_gpu(place_.GetDeviceId(), previous_gpu_);
    }
  }

  Device(const Device&) = delete;

  const phi::Place& place() const { return place_; }
  bool is_gpu() const { return place_.GetType() == phi::AllocationType::GPU; }

  bool is_batch_invariant() const { return is_batch_invariant_; }

  Target target() const {
    if (is_gpu()) return gpu_;
    return Cpu{is_batch_invariant_ ? cpu::matmul_in_order : paddle_matmul};
  }

  void check_here(const char* name, const Tensor& tensor) const {
    if (place_of(name, tensor) != place_) {
      refuse(name, " must be on ", place_, " like ", name_, ", got ", tensor.place());
    }
  }

  // It allocates at least one element, because Paddle 2.6 refuses an output that has no memory.
  Tensor empty(const Shape& shape, DataType dtype) const {
    Tensor tensor = blank_tensor();
    auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
    const phi::DenseTensorMeta meta(dtype, phi::make_ddim(shape));
    dense.set_meta(meta);
    StreamAllocator allocator(place_, gpu_.stream);
    dense.AllocateFrom(&allocator, dtype, std::max<int64_t>(dense.numel(), 1) * phi::SizeOf(dtype));
    return tensor;
  }

  Tensor empty_like(const Tensor& other) const { return empty(other.shape(), other.dtype()); }

  // An output that shares an input's memory, if that has any.
  Tensor alias(const Tensor& input) const { return input.numel() ? input : empty_like(input); }

  // Points each array into one allocation, which the result keeps alive.
  Tensor int32_arrays(std::initializer_list<std::pair<int32_t**, int64_t>> arrays) const {
    int64_t total = 0;
    for (const auto& array : arrays) total += array.second;
    const Tensor storage = empty({total}, DataType::INT32);
    int32_t* next = int32s(storage);
    for (const auto& [pointer, size] : arrays) {
      *pointer = next;
      next += size;
    }
    return storage;
  }

  // Raw memory, which is quicker to allocate than a tensor.
  phi::Allocator::AllocationPtr scratch(size_t bytes) const {
    return StreamAllocator(place_, gpu_.stream).Allocate(bytes);
  }

  // Sets params->scratch if the kernel needs any. The result keeps that memory alive.
  template <class Params>
  phi::Allocator::AllocationPtr provide_scratch(Params* params) const {
    int64_t bytes = scratch_bytes(*params, Cpu{});
    if constexpr (kBuiltForGpu) {
      if (is_gpu()) bytes = scratch_bytes(*params, gpu_);
    }
    if (bytes == 0) return {};
    auto memory = scratch(bytes);
    params->scratch = memory->ptr();
    return memory;
  }

  template <class Params>
  void launch(const Params& params) const {
    check(run_on(target(), params));
  }

 private:
  static phi::Place place_of(const char* name, const Tensor& tensor) {
    if (!tensor.defined() || (!tensor.initialized() && tensor.numel() != 0)) {
      refuse(name, " holds no data: it was made under LazyGuard and never filled, or was freed");
    }
    return tensor.place();
  }

  const char* name_;
  phi::Place place_;
  bool is_batch_invariant_;
  Gpu gpu_{};
  int previous_gpu_ = 0;
};

inline void check_like_x(const Device& device, const char* name, const Tensor& tensor,
                         const Tensor& x) {
  device.check_here(name, tensor);
  check_dtype(name, tensor, {x.dtype()}, " like x");
}

// Whether an input's gradient is wanted, and where a matrix's goes.
struct Request {
  Request(bool wanted = false) : is_wanted(wanted) {}
  operator bool() const { return is_wanted; }

  bool is_wanted;
  const Tensor* main_grad = nullptr;  // float32; if given, it takes the place of a new tensor
  bool adds = false;                  // to what main_grad holds
};

// An output's gradient needs a check too, because the caller of backward() may have made it.
inline void check_gradient(const Device& device, const Tensor& dy, const Shape& shape,
                           DataType dtype, const char* name = "the output's gradient",
                           const char* layout = "of the output") {
  device.check_here(name, dy);
  check_dtype(name, dy, {dtype}, " like the output");
  check_shape(name, dy, shape, layout);
}

}  // namespace paddle_moe
