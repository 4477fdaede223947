// The role that announces the consumers' results.
#pragma once

#include "kernels/decode/signals.cuh"
#include "kernels/decode/sm90/pipeline.cuh"

namespace paddle_moe::sm90::decode {

// The fence takes a microsecond, so a warp of its own waits for it, and not the consumers.
struct Publisher {
  Shared& shared;
  uint32_t parity = 0;

  // All consumer threads call this. The counter grows once what they have written can be seen.
  __device__ __forceinline__ void request(int32_t* counter, int amount) {
    parity ^= 1;
    wait(shared.update_empty, parity);
    if (threadIdx.x == 0) shared.update = {counter, amount};
    shared.update_full.arrive();
  }

  // The publisher's warp calls this. It returns after the request for the counter `last`.
  __device__ __forceinline__ void run(const int32_t* last) {
    for (CounterUpdate update{}; update.counter != last; parity ^= 1) {
      wait(shared.update_full, parity);
      update = shared.update;
      shared.update_empty.arrive();
      if (threadIdx.x % 32 == 0 && update.amount > 0) announce(update.counter, update.amount);
      __syncwarp();
    }
  }
};

}  // namespace paddle_moe::sm90::decode
