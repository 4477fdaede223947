// The decode kernels' fixed sizes and their arguments.
#pragma once

#include <cuda.h>

#include "kernels/arch/lines.h"
#include "kernels/decode/backends.h"
#include "kernels/decode/queue.h"
#include "kernels/gemm/gemm.h"

namespace paddle_moe::decode {

constexpr int kMostTokens = 256;
constexpr int kMostPairs = 2048;
constexpr int kBatchRowStep = 16, kMostBatchRows = 64;
// Grouped int4 has a loop for each variant and size of wgmma. With smaller sizes, its kernel would
// be slower even for the calls that do not use them.
constexpr int kLeastGroupedWgmmaRows = 32;
constexpr int kMostWidth = 1 << 16;  // H and I, so that there are fewer than 2²¹ tasks of a kind
constexpr int kMostFirstSplits = 4, kMostSplitRows = 16;

// A task's tile of the weights, and how much of K one step takes.
struct TileShape {
  int consumers, step_k, weight_bits;

  constexpr int columns() const { return consumers * 2 * kLine; }
  constexpr int step_bytes() const { return columns() * step_k * weight_bits / 8; }
};

// A quantised tile needs two consumers: to make a whole block of quantised activations, or to
// dequantise the weights in time. No step has more than 32 KB of weights.
constexpr TileShape wide_tile(int weight_bits) {
  return {2, weight_bits <= 8 ? kScaleBlock : kLine, weight_bits};
}

// Unquantised weights stream fastest in wide tiles too. But when few experts are at work, only
// narrow tiles give every SM a task.
constexpr TileShape narrow_tile() { return {1, 2 * kLine, 16}; }

// Each has a 128-byte line to itself.
struct Counters {
  alignas(128) int32_t claimed;   // tasks
  alignas(128) int32_t finished;  // tasks of the second GEMMs
};

// The first GEMM reads tokens and writes a row for each pair, which the second reads.
struct Gemm {
  alignas(128) CUtensorMap weights;  // for Hopper; CUDA 12 would align it to only 64 bytes
  GemmParams params;
};

struct Stack {
  Gemm gemms[2];
  int choices;
  int first_part;        // its first row of `parts`
  uint4* split_results;  // [pairs,splits − 1,N/4] of the first GEMM, zeroed
  int32_t* ready;        // [batches,splits]: the tiles of the first GEMM that have been written
};

struct ExpertsParams {
  Stack stacks[kStacks];
  Partition partitions[kStacks];
  Integers expert_ids;
  Floats weights;
  const float* gate_logits;  // [T], optional
  float* parts;              // [pairs,splits,H] for each stack
  bool parts_are_zeroed;     // Then a part that is not zero has been written, and none is counted.
  bool discards_parts;       // from L2, once they have been read
  bool is_batch_invariant;   // It sums and rounds as the grouped GEMMs and their combine do.
  void* y;
  Counters* counters;
  int tokens, hidden, experts;
  int batch_rows;
  int stages, stage_bytes;
  int windows[2];  // for each GEMM, the steps that Hopper may have in flight at once

  MOE_HOST_DEVICE int pairs() const { return tokens * stacks[kRoutedStack].choices; }
};

struct PrepareParams {
  Floats x;
  int tokens, hidden;
  RouteParams route;   // if it has logits
  Floats shared_gate;  // if given, `gate_logits` gets x · gate
  float* gate_logits;
  QuantizedRows quantized_x;  // if given
  uint4* zeroed;
  int zeroed_size;
};

Status launch_prepare(const PrepareParams& params, const Gpu& gpu);

// The arguments of both launches, apart from the weights' descriptors and the stages.
struct Launches {
  Launches(const DecodeParams& params, const Gpu& gpu, Backend backend);

  PrepareParams prepare{};
  ExpertsParams experts{};
  TileShape tile;
  int blocks_per_sm;  // the most that are worth having
  bool is_short;      // see Tuning
  size_t scratch_bytes;
};

}  // namespace paddle_moe::decode
