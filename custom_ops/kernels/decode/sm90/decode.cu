// The host's side of the decode kernels: their arguments, and where their scratch lies.
#include "kernels/decode/sm90/decode.h"

#include <algorithm>

#include "kernels/common/dtype.cuh"
#include "kernels/decode/sm90/tuning.h"
#include "kernels/gemm/sm90/tensor_maps.cuh"

namespace paddle_moe::sm90 {
namespace {

using namespace decode;

// Hands out the scratch. With no base it only measures.
struct Arena {
  uintptr_t base;
  size_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* taken = reinterpret_cast<T*>(base + used);
    used += ceil_div(count * sizeof(T), 128) * 128;
    return taken;
  }

  Fp8Rows take_fp8_rows(int64_t rows, int width) {
    return {take<uint8_t>(rows * fp8_width(width)),
            take<float>(rows * ceil_div(width, kScaleBlock))};
  }
};

void describe_gemms(const DecodeParams& p, const DecodeExperts& experts, Fp8Rows quantized_x,
                    Arena& arena, Stack* stack) {
  GemmParams &first = stack->gemms[0].gemm, &second = stack->gemms[1].gemm;
  const int64_t pairs = p.tokens * stack->choices;
  first.format = second.format = p.format;
  first.segments.experts = second.segments.experts = experts.experts;
  first.w = experts.w_in, first.w_scales = experts.in_scales, first.bias = experts.b_in;
  second.w = experts.w_out, second.w_scales = experts.out_scales, second.bias = experts.b_out;
  first.activation = experts.activation;
  first.shape_k = second.shape_n = p.hidden;
  first.shape_n = second.shape_k = experts.intermediate;
  if (p.format == Format::kFp8) {
    first.quantized_out = arena.take_fp8_rows(pairs, experts.intermediate);
    first.take_fp8(quantized_x);
    second.take_fp8(first.quantized_out);
  } else {
    first.x = p.x;
    first.out = {arena.take<uint16_t>(pairs * experts.intermediate), p.x.dtype};
    second.x = {first.out.data, p.x.dtype};
  }
}

struct Launches {
  PrepareParams prepare{};
  ExpertsParams experts{};
  Variant variant;
  size_t scratch_bytes;

  Launches(const DecodeParams& p, const Gpu& gpu) {
    const Tuning tuning(p, gpu);
    variant = tuning.variant();
    const DecodeExperts* given[kStacks] = {&p.shared, &p.routed};
    Arena arena{reinterpret_cast<uintptr_t>(p.scratch)};
    ExpertsParams& e = experts;
    e.expert_ids = p.expert_ids, e.weights = p.weights, e.y = p.y;
    e.tokens = p.tokens, e.hidden = p.hidden, e.experts = p.routed.experts;
    e.batch_rows = std::min(ceil_div(p.tokens, kRowStep) * kRowStep, kMostBatchRows);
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
      const int quads = e.partitions[i].tiles[0] * tile_boxes(variant) * kLine / 4;
      stack.partial_sums =
          arena.take<uint4>(int64_t{pairs} * (e.partitions[i].splits[0] - 1) * quads);
      stack.first_part = parts;
      parts += pairs * e.partitions[i].splits[1];
    }
    const size_t counter_bytes = arena.used;
    e.parts = arena.take<float>(int64_t{parts} * p.hidden);
    e.parts_are_zeroed = arena.used - counter_bytes <= kMostZeroedBytes;
    prepare.zeroed = reinterpret_cast<uint4*>(e.counters);
    prepare.zeroed_size = (e.parts_are_zeroed ? arena.used : counter_bytes) / sizeof(uint4);

    if (p.shared_gate.data) e.gate_logits = prepare.gate_logits = arena.take<float>(p.tokens);
    if (p.format == Format::kFp8) prepare.quantized_x = arena.take_fp8_rows(p.tokens, p.hidden);
    for (int i = 0; i < kStacks; ++i) {
      if (given[i]->experts) describe_gemms(p, *given[i], prepare.quantized_x, arena, &e.stacks[i]);
    }
    scratch_bytes = arena.used;
  }
};

template <class T>
auto launcher(Variant variant) {
  if (variant == Variant::kFp8) return launch_experts<T, Variant::kFp8>;
  if (variant == Variant::kInt8) return launch_experts<T, Variant::kInt8>;
  if (variant == Variant::kInt4) return launch_experts<T, Variant::kInt4>;
  if (variant == Variant::kWide) return launch_experts<T, Variant::kWide>;
  return launch_experts<T, Variant::kNarrow>;
}

bool suits(const DecodeExperts& stack) {
  return stack.intermediate % 8 == 0 && stack.intermediate <= kMostWidth &&
         rows_aligned(stack.w_in.data, 0) && rows_aligned(stack.w_out.data, 0) &&
         rows_aligned(stack.in_scales, 0) && rows_aligned(stack.out_scales, 0);
}

}  // namespace

bool suits(const DecodeParams& p) {
  return p.tokens <= kMostTokens && p.tokens * p.top_k <= kMostPairs && p.hidden <= kMostWidth &&
         size_of(p.x.dtype) == kElementBytes && rows_aligned(p.x.data, p.hidden * kElementBytes) &&
         rows_aligned(p.shared_gate.data, 0) && suits(p.routed) && suits(p.shared) &&
         beats_grouped_gemms(p);
}

size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu) {
  return Launches(params, gpu).scratch_bytes;
}

Status run(const DecodeParams& params, const Gpu& gpu) {
  Launches launches(params, gpu);
  for (Stack& stack : launches.experts.stacks) {
    for (Gemm& product : stack.gemms) {
      if (!product.gemm.w.data) continue;
      const Status status = weight_map(&product.weights, product.gemm);
      if (!status.ok()) return status;
    }
  }
  const Status status = launch_prepare(launches.prepare, gpu);
  if (!status.ok()) return status;
  const auto launch = params.x.dtype == DType::kFloat16 ? launcher<half>(launches.variant)
                                                        : launcher<bfloat16>(launches.variant);
  return launch(launches.experts, gpu);
}

}  // namespace paddle_moe::sm90
