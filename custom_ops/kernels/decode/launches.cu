// The host's side of the decode kernels: their arguments, and where their scratch lies.
#include <algorithm>

#include "kernels/decode/tuning.h"

namespace paddle_moe::decode {
namespace {

// This hands out the scratch. With no base, it only measures the size.
struct Arena {
  uintptr_t base;
  size_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* taken = reinterpret_cast<T*>(base + used);
    used += ceil_div(count * sizeof(T), 128) * 128;
    return taken;
  }

  QuantizedRows take_quantized_rows(Format format, int64_t rows, int width) {
    return {take<uint8_t>(rows * quantized_width(width)),
            RowScales::by_row(take<float>(rows * ceil_div(width, kScaleBlock)), width),
            has_ue8m0_rows(format)};
  }
};

void describe_gemms(const DecodeParams& p, const DecodeExperts& experts, const void* x,
                    QuantizedRows quantized_x, Arena& arena, Stack* stack) {
  GemmParams &first = stack->gemms[0].params, &second = stack->gemms[1].params;
  const int64_t pairs = p.tokens * stack->choices;

  first.segments.experts = second.segments.experts = experts.experts;
  first.w = experts.w_in, first.bias = experts.b_in;
  second.w = experts.w_out, second.bias = experts.b_out;
  first.activation = experts.activation;
  first.shape_k = second.shape_n = p.hidden;
  first.shape_n = second.shape_k = experts.intermediate;
  if (quantizes_input(p.routed.w_in.format)) {
    first.quantized_out = arena.take_quantized_rows(first.w.format, pairs, experts.intermediate);
    first.take_quantized(quantized_x);
    second.take_quantized(first.quantized_out);
  } else {
    first.x = {x, p.x.dtype};
    first.out = {arena.take<uint16_t>(pairs * experts.intermediate), p.x.dtype};
    second.x = {first.out.data, p.x.dtype};
  }
}

bool suits(const DecodeExperts& stack, Format format) {
  const auto suits_matrix = [&](const Weights& w) {
    return w.format == format && rows_aligned(w.values, 0) && rows_aligned(w.scales, 0);
  };
  return stack.experts == 0 || (stack.intermediate % 8 == 0 && stack.intermediate <= kMostWidth &&
                                suits_matrix(stack.w_in) && suits_matrix(stack.w_out));
}

}  // namespace

Launches::Launches(const DecodeParams& p, const Gpu& gpu, Backend backend) {
  const Tuning tuning(p, gpu, backend);
  tile = tuning.tile(), blocks_per_sm = tuning.blocks_per_sm(), is_short = tuning.is_short();
  const DecodeExperts* given[kStacks] = {&p.shared, &p.routed};
  Arena arena{reinterpret_cast<uintptr_t>(p.scratch)};
  ExpertsParams& e = experts;
  e.expert_ids = p.expert_ids, e.weights = p.weights, e.y = p.y;
  e.tokens = p.tokens, e.hidden = p.hidden, e.experts = p.routed.experts;
  e.batch_rows = tuning.batch_rows(), e.is_batch_invariant = gpu.is_batch_invariant;
  for (int i = 0; i < 2; ++i) e.windows[i] = tuning.window(i);
  prepare = {p.x, p.tokens, p.hidden, p.route, p.shared_gate};

  e.counters = arena.take<Counters>(1);
  int parts = 0;
  for (int i = 0; i < kStacks; ++i) {
    Stack& stack = e.stacks[i];
    stack.choices = i == kRoutedStack ? p.top_k : 1;
    const int pairs = p.tokens * stack.choices;
    const int most_batches = std::min(pairs, given[i]->experts + pairs / e.batch_rows);
    e.partitions[i] = tuning.partition(*given[i]);
    stack.ready = arena.take<int32_t>(most_batches * e.partitions[i].splits[1]);
    const int quads = e.partitions[i].tiles[0] * tile.columns() / 4;
    stack.split_results =
        arena.take<uint4>(int64_t{pairs} * (e.partitions[i].splits[0] - 1) * quads);
    stack.first_part = parts;
    parts += pairs * e.partitions[i].splits[1];
  }
  const size_t counter_bytes = arena.used;
  e.parts = arena.take<float>(int64_t{parts} * p.hidden);
  e.parts_are_zeroed = arena.used - counter_bytes <= kMostZeroedBytes;
  e.discards_parts = !e.parts_are_zeroed && p.hidden * sizeof(float) % kCacheLineBytes == 0;
  prepare.zeroed = reinterpret_cast<uint4*>(e.counters);
  prepare.zeroed_size = (e.parts_are_zeroed ? arena.used : counter_bytes) / sizeof(uint4);

  if (p.shared_gate.data) e.gate_logits = prepare.gate_logits = arena.take<float>(p.tokens);
  const Format format = p.routed.w_in.format;
  const bool is_given = p.routed_quantized_x.values;
  if (quantizes_input(format) && (!is_given || p.shared.experts))
    prepare.quantized_x = arena.take_quantized_rows(format, p.tokens, p.hidden);
  if (p.shared.experts)
    describe_gemms(p, p.shared, p.x.data, prepare.quantized_x, arena, &e.stacks[kSharedStack]);
  describe_gemms(p, p.routed, p.routed_x ? p.routed_x : p.x.data,
                 is_given ? p.routed_quantized_x : prepare.quantized_x, arena,
                 &e.stacks[kRoutedStack]);
  scratch_bytes = arena.used;
}

bool can_run(const DecodeParams& p) {
  const Format format = p.routed.w_in.format;
  return p.tokens > 0 && p.tokens <= kMostTokens && p.tokens * p.top_k <= kMostPairs &&
         p.hidden <= kMostWidth && size_of(p.x.dtype) == kElementBytes &&
         rows_aligned(p.x.data, p.hidden * kElementBytes) && rows_aligned(p.shared_gate.data, 0) &&
         rows_aligned(p.routed_quantized_x.values, 0) && suits(p.routed, format) &&
         suits(p.shared, format) && beats_grouped_gemms(p);
}

size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu, Backend backend) {
  return Launches(params, gpu, backend).scratch_bytes;
}

}  // namespace paddle_moe::decode
