// The decode kernels' fixed sizes and their arguments.
#pragma once

#include "kernels/decode/decode.h"
#include "kernels/decode/queue.h"
#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90::decode {

constexpr int kMostTokens = 256;
constexpr int kMostPairs = 2048;
constexpr int kMostBatchRows = 64;
constexpr int kMostWidth = 1 << 16;  // H and I, so that there are fewer than 2²¹ tasks of a kind
constexpr int kMostFirstSplits = 4;
constexpr int kMostStages = 10;

// A kernel's format and tile. Quantised tiles need two math groups: FP8 for a whole block of
// activations, and integers to widen the weights in time. Unquantised weights stream fastest in
// such tiles too, but with few experts at work only narrow ones are enough to go round.
enum class Variant { kNarrow, kWide, kFp8, kInt8, kInt4 };

constexpr Format format_of(Variant variant) {
  return variant == Variant::kNarrow ? Format::kUnquantized : Format(int(variant) - 1);
}
static_assert(format_of(Variant::kInt4) == Format::kInt4);

constexpr int consumers(Variant variant) { return variant == Variant::kNarrow ? 1 : 2; }
constexpr int tile_boxes(Variant variant) { return consumers(variant) * kConsumerBoxes; }
constexpr int step_k(Variant variant) { return variant == Variant::kWide ? kLine : kScaleBlock; }
constexpr int step_lines(Variant variant) { return step_k(variant) / line_k(format_of(variant)); }

constexpr int step_weight_bytes(Variant variant) {
  return tile_boxes(variant) * step_lines(variant) * box_bytes(format_of(variant));
}

// Each has a 128-byte line to itself.
struct Counters {
  alignas(128) int32_t claimed;   // tasks
  alignas(128) int32_t finished;  // tasks of the second products
};

struct Gemm {
  CUtensorMap weights;
  GemmParams gemm;  // the first reads tokens and writes a row a pair, which the second reads
};

struct Stack {
  Gemm gemms[2];
  int choices;
  int first_part;       // its first row of `parts`
  uint4* partial_sums;  // [pairs,splits − 1,N/4] of the first product, zeroed
  int32_t* ready;       // [batches,splits]: the tiles of the first product that have been written
};

struct ExpertsParams {
  Stack stacks[kStacks];
  Partition partitions[kStacks];
  Integers expert_ids;
  Floats weights;
  const float* gate_logits;  // [T], optional
  float* parts;              // [pairs,splits,H] for each stack
  bool parts_are_zeroed;     // then each shows that it has been written, and nothing counts them
  void* y;
  Counters* counters;
  int tokens, hidden, experts;
  int batch_rows;
  int stages, stage_bytes;
  int windows[2];  // of each product: the steps that may be on their way at once
};

struct PrepareParams {
  Floats x;
  int tokens, hidden;
  RouteParams route;   // if it has logits
  Floats shared_gate;  // if given, `gate_logits` gets x · gate
  float* gate_logits;
  Fp8Rows quantized_x;  // if given
  uint4* zeroed;
  int zeroed_size;
};

Status launch_prepare(const PrepareParams& params, const Gpu& gpu);

// It sets the number and size of the slots.
template <class T, Variant kVariant>
Status launch_experts(ExpertsParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90::decode
