// New tensors and their memory, without paddle::empty.
#pragma once

#include "ops/support/checks.h"
#include "paddle/phi/common/memory_utils.h"

// Paddle exports this but has no header for it.
namespace paddle::experimental {
[[gnu::weak]] phi::DenseTensor* SetKernelOutput(Tensor* output);
}

namespace paddle_moe {

// A dense tensor whose shape, dtype and memory are yet to be set. We must never construct one: its
// size depends on the flags that Paddle was built with.
inline Tensor blank_tensor() {
  if (!paddle::experimental::SetKernelOutput) return paddle::empty({0});  // microseconds slower
  Tensor tensor;
  paddle::experimental::SetKernelOutput(&tensor);
  return tensor;
}

// Under any stream_guard, paddle::empty draws on the default stream's pool. Scratch that one stream
// has freed, and is still using, would go to the next.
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

}  // namespace paddle_moe
