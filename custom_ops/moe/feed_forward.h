// The two matrices of feed-forward experts, and the parameters of the two GEMMs that apply them.
#pragma once

#include "kernels/decode/decode.h"
#include "moe/adapters.h"

namespace paddle_moe {

inline void check_hidden(const Tensor& x, int64_t hidden) {
  if (last_size(x) != hidden) {
    refuse("x must have shape [..., H] with H = ", hidden, ", got ", text(x.shape()));
  }
}

// The two matrices of a feed-forward block, stacked over the routed experts or of a shared expert.
struct Experts {
  ExpertMatrix w_in, w_out;
  Activation activation;
  bool weight_on_input = false;  // A routing weight multiplies x, and not the result.

  // The same experts, where the two tensors of values are in a quantised format.
  Experts quantized(const Device& device, const Tensor& x, Format format, int hidden,
                    int intermediate, const Tensor& in_scales, const Tensor& out_scales) const {
    return {w_in.quantized(device, x, format, in_scales, {hidden, intermediate, halves()}),
            w_out.quantized(device, x, format, out_scales, {intermediate, hidden, 1}), activation,
            weight_on_input};
  }

  bool has_adapters() const { return w_in.adapter.exists() || w_out.adapter.exists(); }
  int halves() const { return is_gated(activation) ? 2 : 1; }

  // These hold once the checks have passed.
  int count() const { return w_in.values.dims()[0]; }  // E, unless the expert is shared
  int hidden() const { return w_out.outputs(); }
  int intermediate() const { return w_out.inputs(); }
  int columns() const { return intermediate() * halves(); }

  // Checks stacked experts, and returns their number.
  int check_stacked(const Device& device, const Tensor& x) const {
    if (!w_in.is_quantized()) check_weight_rank("w_in", w_in.values, 3, "[E, H, 2I] or [E, H, I]");
    const int64_t experts = w_in.values.dims().size() > 0 ? w_in.values.dims()[0] : 0;
    check_range("the number of experts", experts, 1, kMaxExperts);
    check(device, x, experts);
    return experts;
  }

  // `experts` is kUnstacked for a shared expert.
  void check(const Device& device, const Tensor& x, int experts) const {
    w_in.is_quantized() ? check_quantized(device, x, experts)
                        : check_unquantized(device, x, experts);
    check_bias(device, "b_in", w_in.bias, x, std::max(experts, 1), columns());
    check_bias(device, "b_out", w_out.bias, x, std::max(experts, 1), hidden());
    w_in.check_adapter(device, x, experts, "lora_in_a", "lora_in_b");
    w_out.check_adapter(device, x, experts, "lora_out_a", "lora_out_b");
  }

  GemmParams first_gemm(const RowsOf& x, const Rows& rows, const Tensor& out) const {
    return {floats(x.matrix), x.row_tokens,  w_in.weights(), floats(w_in.bias),
            activation,       writable(out), rows.segments,  rows.tile_counter(0),
            hidden(),         intermediate()};
  }

  GemmParams second_gemm(const Tensor& activated, const Rows& rows, const Tensor& out) const {
    return {floats(activated), nullptr,       w_out.weights(), floats(w_out.bias),
            Activation{},      writable(out), rows.segments,   rows.tile_counter(1),
            intermediate(),    hidden()};
  }

  DecodeExperts for_decode(int experts) const {
    return {experts,         intermediate(),    activation,        w_in.weights(),
            w_out.weights(), floats(w_in.bias), floats(w_out.bias)};
  }

 private:
  void check_unquantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked, gated = is_gated(activation);
    const char* in_name = shared ? "the shared expert's w_in" : "w_in";
    const char* out_name = shared ? "the shared expert's w_out" : "w_out";
    const char* out_layout = shared ? "[I, H]" : "[E, I, H]";
    const char* in_layout = gated ? (shared ? "[H, 2I]" : "[E, H, 2I] for a gated activation")
                                  : (shared ? "[H, I]" : "[E, H, I] for an ungated activation");
    check_like_x(device, in_name, w_in.values, x);
    check_like_x(device, out_name, w_out.values, x);
    check_weight_rank(out_name, w_out.values, shared ? 2 : 3, out_layout);
    check_shape(out_name, w_out.values, stacked(experts, {intermediate(), last_size(x)}),
                out_layout);
    check_shape(in_name, w_in.values, stacked(experts, {last_size(x), columns()}), in_layout);
  }

  void check_quantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked;
    check_hidden(x, hidden());
    w_in.check_takes(x);
    w_in.check_quantized(device, experts,
                         shared ? "the shared expert's w_in.values" : "w_in.values",
                         shared ? "the shared expert's w_in.scales" : "w_in.scales");
    w_out.check_quantized(device, experts,
                          shared ? "the shared expert's w_out.values" : "w_out.values",
                          shared ? "the shared expert's w_out.scales" : "w_out.scales");
  }
};

// Whether the routed experts' outputs should wait in L2 for the combine, which then discards them.
// They are then never written to memory. That pays where memory is the limit, or where they and the
// activations fit in half of L2. With only a few megabytes, discarding costs more than it saves.
inline bool keeps_outputs(const Device& device, const Experts& experts, const Tensor& x,
                          const Rows& rows) {
  const int64_t column_bytes = int64_t{rows.segments.rows} * size_of(floats(x).dtype);
  const int64_t bytes = column_bytes * experts.hidden();
  const bool fit = bytes + column_bytes * experts.intermediate() <= 25 << 20;
  return rows.tokens && !experts.has_adapters() && bytes >= 6 << 20 &&
         (fit || rows.segments.mean_rows() <= 96) &&
         bytes / rows.segments.rows % kCacheLineBytes == 0 && allows_hopper(device.target());
}

// The experts' input. If it came quantised, `x` only has its shape and the result's dtype.
struct Tokens {
  const Tensor& x;
  QuantizedRows quantized = {};
};

// Both GEMMs, ready to launch. It allocates all that they write, and launches any copy of x that
// the first one reads. So their launches may overlap others: see kernels/common/launch.cuh.
class ExpertGemms {
 public:
  // If `pre_activation` is given, it gets what the backward needs.
  ExpertGemms(const Device& device, const Experts& experts, const Tokens& tokens, const Rows& rows,
              Tensor* pre_activation)
      : outputs(device.empty({rows.segments.rows, experts.hidden()}, tokens.x.dtype())),
        activated_(device.empty({rows.segments.rows, experts.intermediate()}, tokens.x.dtype())) {
    const Tensor& x = tokens.x;
    const int count = rows.segments.rows;
    if (pre_activation) *pre_activation = device.empty({count, experts.columns()}, x.dtype());
    if (count == 0) return;
    const Format format = experts.w_in.format;
    const bool quantizes = quantizes_input(format);
    x_ = quantizes && !rows.input_weights.data
             ? RowsOf{x, rows.tokens}
             : input_rows(device, x, rows, experts.intermediate());
    first = experts.first_gemm(x_, rows, activated_);
    second = experts.second_gemm(activated_, rows, outputs);
    first.pre_activation = pre_activation ? address(*pre_activation) : nullptr;
    first.evicts_weights = second.evicts_weights = second.keeps_out =
        keeps_outputs(device, experts, x, rows);
    if (!quantizes) return;
    first.quantized_out =
        allocate_rows(device, format, count, first.shape_n, true, &quantized_activated_);
    first.take_quantized(tokens.quantized.values ? tokens.quantized : quantize_x(device, rows));
    second.take_quantized(first.quantized_out);
  }

  Tensor outputs;            // [rows,H]
  GemmParams first, second;  // They are described only if there are rows.

 private:
  QuantizedRows quantize_x(const Device& device, const Rows& rows) {
    const int tokens = every_token(x_.matrix).rows;
    const bool gathers = x_.row_tokens;
    const bool sorts = gathers && sorts_rows(device, rows, first.shape_n, true);
    QuantizeRowsParams quantize{first.x, {}, tokens, first.shape_k};
    quantize.out = allocate_rows(device, first.w.format, sorts ? rows.segments.rows : tokens,
                                 first.shape_k, sorts || !gathers, &quantized_x_);
    quantize.reads_early = gathers;  // The plan's launches come before it.
    if (sorts) {
      quantize.positions = static_cast<const int32_t*>(rows.map.positions.data);
      quantize.choices = rows.map.choices;
      first.row_tokens = nullptr;
    }
    device.launch(quantize);
    return quantize.out;
  }

  RowsOf x_;
  Tensor activated_, quantized_x_, quantized_activated_;
};

}  // namespace paddle_moe
