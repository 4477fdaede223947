// The step "expert GEMMs": the two matrices of a feed-forward block, stacked over experts or of one
// shared expert.
#pragma once

#include "ops/support/quantized.h"
#include "ops/support/rows_of.h"

namespace paddle_moe {

inline Activation activation_option(const std::vector<int>& options, size_t index,
                                    const FloatOptions& reals = {}, size_t first = 0) {
  const int code = option(options, index, 0);
  check_range("the activation's code", code, 0, kActivationCount - 1);
  Activation activation{code};
  if (const float alpha = option(reals, first, 0.f)) activation.alpha = alpha;
  if (const float limit = option(reals, first + 1, 0.f)) activation.limit = limit;
  return activation;
}

inline void check_like_x(const Device& device, const char* name, const Tensor& tensor,
                         const Tensor& x) {
  device.check_here(name, tensor);
  check_dtype(name, tensor, {x.dtype()}, " like x");
}

inline void check_bias_shape(const char* name, const Tensor& bias, int64_t experts, int64_t width) {
  if (!has_shape(bias, {experts, 1, width})) {
    check_shape(name, bias, {experts, width}, "[E, 1, N] or [E, N]");
  }
}

inline void check_bias(const Device& device, const char* name, const OptionalTensor& bias,
                       const Tensor& x, int64_t experts, int64_t width) {
  if (!bias) return;
  check_like_x(device, name, *bias, x);
  check_bias_shape(name, *bias, experts, width);
}

// What quantised matrices need beside their values, whose padding hides their sizes.
struct Quantization {
  Format format = Format::kUnquantized;
  int hidden = 0, inner = 0;
  const Tensor* in_scales = nullptr;
  const Tensor* out_scales = nullptr;
};

// From the three int options at `first`: format, H, I.
inline Quantization quantization_options(const IntOptions& ints, size_t first,
                                         const Tensor& in_scales, const Tensor& out_scales) {
  return {format_option(ints, first), option(ints, first + 1, 0), option(ints, first + 2, 0),
          &in_scales, &out_scales};
}

struct FeedForward {
  const Tensor& w_in;
  const Tensor& w_out;
  const OptionalTensor& b_in;
  const OptionalTensor& b_out;
  Activation activation;
  Quantization quantization = {};

  Format format() const { return quantization.format; }
  bool is_quantized() const { return format() != Format::kUnquantized; }
  int halves() const { return is_gated(activation) ? 2 : 1; }

  // These hold once the checks have passed.
  int stack() const { return w_in.dims()[0]; }  // E, unless the expert is shared
  int hidden() const { return is_quantized() ? quantization.hidden : last_size(w_out); }
  int inner() const { return is_quantized() ? quantization.inner : last_size(w_out, 1); }
  int columns() const { return inner() * halves(); }
  Weights weights(const Tensor& values, const Tensor* scales) const {
    return {address(values), kernel_dtype(values.dtype()), false, format(),
            is_quantized() ? address(*scales) : nullptr};
  }
  Weights in_weights() const { return weights(w_in, quantization.in_scales); }
  Weights out_weights() const { return weights(w_out, quantization.out_scales); }

  // Checks stacked experts, and returns their number.
  int check_stacked(const Device& device, const Tensor& x) const {
    if (!is_quantized()) check_weight_rank("w_in", w_in, 3, "[E, H, 2I] or [E, H, I]");
    const int64_t experts = w_in.dims().size() > 0 ? w_in.dims()[0] : 0;
    check_range("the number of experts", experts, 1, kMaxExperts);
    check(device, x, experts);
    return experts;
  }

  // `experts` is kUnstacked for a shared expert.
  void check(const Device& device, const Tensor& x, int experts) const {
    is_quantized() ? check_quantized(device, x, experts) : check_unquantized(device, x, experts);
    check_bias(device, "b_in", b_in, x, std::max(experts, 1), columns());
    check_bias(device, "b_out", b_out, x, std::max(experts, 1), hidden());
  }

  // In FP8, either product still needs take_fp8().
  GemmParams first_product(const RowsOf& x, const Rows& rows, Tensor& out) const {
    GemmParams p{floats(x.matrix), x.row_tokens,  in_weights(),         floats(b_in), activation,
                 writable(out),    rows.segments, rows.tile_counter(0), hidden(),     inner()};

    return p;
  }

  GemmParams second_product(const Tensor& activated, const Rows& rows, Tensor& out) const {
    GemmParams p{floats(activated), nullptr,       out_weights(), floats(b_out),
                 Activation{},      writable(out), rows.segments, rows.tile_counter(1),
                 inner(),           hidden()};

    return p;
  }

  // Returns [rows,H]. If given, `kept` gets the pre-activation.
  Tensor run(const Device& device, const Tensor& x, const Rows& rows, Tensor* kept) const {
    const int count = rows.segments.rows;
    Tensor activated = device.empty({count, inner()}, x.dtype());
    Tensor outputs = device.empty({count, hidden()}, x.dtype());
    if (kept) *kept = device.empty({count, columns()}, x.dtype());
    if (count == 0) return outputs;
    const bool fp8 = quantizes_input(format());
    const RowsOf x_rows =
        fp8 ? RowsOf{x, rows.tokens} : rows_for_products(device, x, rows, inner());
    GemmParams first = first_product(x_rows, rows, activated);
    GemmParams second = second_product(activated, rows, outputs);
    first.pre_activation = kept ? address(*kept) : nullptr;
    if (fp8) {
      run_fp8(device, every_token(x).rows, first, second);
    } else {
      first.finished_rows = rows.finished_rows;
      second.follow(first);
      device.launch(first);
      device.launch(second);
    }
    return outputs;
  }

 private:
  void run_fp8(const Device& device, int tokens, GemmParams first, GemmParams second) const {
    const Fp8Buffer x(device, tokens, hidden()), activated(device, first.segments.rows, inner());
    device.launch(QuantizeRowsParams{first.x, x.rows, tokens, hidden()});
    first.take_quantized(x.rows);
    first.quantized_out = activated.rows;
    second.take_quantized(activated.rows);
    device.launch(first);
    device.launch(second);
  }

  void check_unquantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked, gated = is_gated(activation);
    const char* in_name = shared ? "the shared expert's w_in" : "w_in";
    const char* out_name = shared ? "the shared expert's w_out" : "w_out";
    const char* out_layout = shared ? "[I, H]" : "[E, I, H]";
    const char* in_layout = gated ? (shared ? "[H, 2I]" : "[E, H, 2I] for a gated activation")
                                  : (shared ? "[H, I]" : "[E, H, I] for an ungated activation");
    check_like_x(device, in_name, w_in, x);
    check_like_x(device, out_name, w_out, x);
    check_weight_rank(out_name, w_out, shared ? 2 : 3, out_layout);
    check_shape(out_name, w_out, stacked(experts, {inner(), last_size(x)}), out_layout);
    check_shape(in_name, w_in, stacked(experts, {last_size(x), columns()}), in_layout);
  }

  void check_quantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked;
    check_hidden(x, hidden());
    QuantizedShapes(format(), experts, hidden(), inner(), halves())
        .check_kernel_order(device, shared ? "the shared expert's w_in.values" : "w_in.values",
                            w_in, shared ? "the shared expert's w_in.scales" : "w_in.scales",
                            *quantization.in_scales);
    QuantizedShapes(format(), experts, inner(), hidden(), 1)
        .check_kernel_order(device, shared ? "the shared expert's w_out.values" : "w_out.values",
                            w_out, shared ? "the shared expert's w_out.scales" : "w_out.scales",
                            *quantization.out_scales);
  }
};

}  // namespace paddle_moe
