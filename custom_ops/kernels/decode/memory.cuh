// A decode block's shared memory. It holds the stages, whose size follows the batch, then the back
// end's Shared, and then the block's plan.
#pragma once

#include "kernels/decode/params.h"
#include "kernels/formats/boxes.h"

namespace paddle_moe::decode {

// A thread's results in one task.
using Accumulators = float[kConsumerBoxes][kMostBatchRows / 2];

struct QueuedTask : Task {
  int16_t pairs[kMostBatchRows];
  int16_t sources[kMostBatchRows];  // the rows that they read
};

// What follows Shared has an entry for each pair, and there are no more batches than pairs.
template <class Shared>
struct BlockMemory {
  uint8_t* stages;
  Shared& shared;
  int16_t* experts;  // each pair's, or −1
  Batch* batches;

  __device__ BlockMemory(const ExpertsParams& p, uint8_t* memory)
      : stages(memory),
        shared(*reinterpret_cast<Shared*>(memory + p.stages * p.stage_bytes)),
        experts(reinterpret_cast<int16_t*>(&shared + 1)),
        batches(reinterpret_cast<Batch*>(experts + padded_pairs(p))) {}

  // The pairs are read eight at a time.
  MOE_HOST_DEVICE static int padded_pairs(const ExpertsParams& p) { return (p.pairs() + 7) & -8; }

  static int bytes_after_stages(const ExpertsParams& p) {
    return sizeof(Shared) + padded_pairs(p) * (sizeof(int16_t) + sizeof(Batch));
  }

  __device__ Queue queue(const ExpertsParams& p) const {
    return {p.partitions, batches, shared.routed_batches, p.tokens, p.batch_rows};
  }
};

}  // namespace paddle_moe::decode
