// The conversions of conversions.h, for any format. Each step is a function of one block's number,
// which the CPU and the GPU both call, so that they give the same bits.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/conversions.h"

namespace paddle_moe::conversion {

// Up to kBlockK weights of one column, from input k on.
struct WeightBlock {
  int64_t expert;
  int half, n, k;
};

// Where a block lies in each array. Blocks are numbered [expert,k,half,n].
template <class F>
struct Blocks : ConversionParams {
  using Scale = typename F::Scale;
  static constexpr int kSize = kBlockK<F>;
  static_assert(kSize * F::kBits % 8 == 0, "two blocks must share no stored byte");
  static_assert(F::kBits == 4 || F::kBits == 8 || F::kBits == 12, "store_code() knows these sizes");

  typename F::Order order;
  QuantizedLayout layout;
  int k_blocks, width;

  // Kernel order also has blocks in its padding.
  Blocks(const ConversionParams& params, bool padded)
      : ConversionParams(params),
        order(F::Order::of(shape)),
        layout(layout_of<F>(shape)),
        k_blocks(ceil_div(padded ? order.padded_k() : shape.shape_k, kSize)),
        width(padded ? order.padded_n() : shape.shape_n) {}

  int64_t count() const { return int64_t{experts} * k_blocks * shape.halves * width; }

  MOE_HOST_DEVICE WeightBlock at(int64_t number) const {
    const int64_t row = number / width, slab = row / shape.halves;
    return {slab / k_blocks, int(row % shape.halves), int(number % width),
            int(slab % k_blocks) * kSize};
  }

  MOE_HOST_DEVICE int size(const WeightBlock& b) const {
    return lesser(shape.shape_k - b.k, +kSize);
  }

  // Whether this is the first of the blocks that share a scale.
  MOE_HOST_DEVICE bool owns_scale(const WeightBlock& b) const {
    return b.n % F::kGroupN == 0 && (F::kGroupK || b.k == 0);
  }

  MOE_HOST_DEVICE Scale& stored_scale(const WeightBlock& b) const {
    const auto [rows, groups] = layout.stored_scales;
    const int64_t row = b.expert * rows + b.half * (rows / shape.halves) + b.n / F::kGroupN;
    return static_cast<Scale*>(stored.scales)[row * groups + (F::kGroupK ? b.k / kSize : 0)];
  }

  MOE_HOST_DEVICE Scale& ordered_scale(const WeightBlock& b) const {
    return static_cast<Scale*>(
        ordered.scales)[b.expert * layout.scales.count() + order.scale_index(b.half, b.n, b.k)];
  }

  MOE_HOST_DEVICE uint8_t* stored_row(const WeightBlock& b, int n) const {
    const auto [rows, bytes] = layout.stored_values;
    return stored.values + (b.expert * rows + b.half * shape.shape_n + n) * bytes;
  }

  MOE_HOST_DEVICE uint8_t* ordered_values(const WeightBlock& b) const {
    return ordered.values + b.expert * layout.values.count();
  }

  // A block's codes must be stored in order. k is below 2^28, so a bit's number fits 32 bits.
  MOE_HOST_DEVICE static void store_code(uint8_t* row, int k, Code<F> code) {
    const uint32_t bit = uint32_t(k) * F::kBits, shift = bit % 8;
    uint8_t* bytes = row + bit / 8;
    bytes[0] = shift ? bytes[0] | code << shift : code;
    if (F::kBits > 8) bytes[1] = code >> (8 - shift);
  }

  MOE_HOST_DEVICE static Code<F> load_code(const uint8_t* row, int k) {
    const uint32_t bit = uint32_t(k) * F::kBits;
    const uint8_t* bytes = row + bit / 8;
    return (F::kBits > 8 ? bytes[1] << 8 | bytes[0] : bytes[0]) >> bit % 8 & ((1 << F::kBits) - 1);
  }

  // Calls f(codec, the float's bits, k) for each of the block's weights in w.
  template <class Visit>
  MOE_HOST_DEVICE void for_each_float(const WeightBlock& b, int first, int end, Visit&& f) const {
    codec::with_dtype(w.dtype, [&](auto type) {
      const int64_t columns = shape.columns();
      auto* column = static_cast<typename decltype(type)::Bits*>(w.data) +
                     b.expert * shape.shape_k * columns + b.half * shape.shape_n + b.n;
      for (int k = first; k < end; ++k) f(type, column[k * columns], k);
    });
  }

  // Calls f(codes, first k, end) for each of the block's slices in kernel order.
  template <class Visit>
  MOE_HOST_DEVICE void for_each_slice(const WeightBlock& b, Visit&& f) const {
    for (int k = b.k, end = b.k + size(b); k < end; k += kSliceK) {
      Code<F> codes[kSliceK];
      order.read_slice(ordered_values(b), b.half, b.n, k, codes);
      f(codes, k, lesser(k + kSliceK, end));
    }
  }
};

// The one further from zero, or of a pair ±a the negative one. NaN always wins.
MOE_HOST_DEVICE float more_extreme(float a, float b) {
  return b != b || fabsf(b) > fabsf(a) || (b == -a && b < 0) ? b : a;
}

template <class F>
struct FindExtremes {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    float extreme = 0.f;
    p.for_each_float(b, b.k, b.k + p.size(b), [&](auto type, auto bits, int) {
      extreme = more_extreme(extreme, type.widen(bits));
    });
    static_cast<float*>(p.scratch)[number] = extreme;
  }
};

template <class F>
struct FindScales {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    if (!p.owns_scale(b)) return;
    const float* extremes = static_cast<const float*>(p.scratch) + number;
    float extreme = 0.f;
    for (int64_t block = 0; block < (F::kGroupK ? 1 : p.k_blocks); ++block) {
      for (int i = 0; i < lesser(+F::kGroupN, p.shape.shape_n - b.n); ++i)
        extreme = more_extreme(extreme, extremes[block * p.shape.columns() + i]);
    }
    p.stored_scale(b) = fabsf(extreme) <= FLT_MAX ? F::scale_for(extreme) : +F::kNanScale;
  }
};

template <class F>
struct Encode {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    const auto scale = p.stored_scale(b);
    const bool is_nan = F::factor(scale) != F::factor(scale);
    uint8_t* row = p.stored_row(b, b.n);
    p.for_each_float(b, b.k, b.k + p.size(b), [&](auto type, auto bits, int k) {
      p.store_code(row, k, is_nan ? 0 : F::encode(type.widen(bits), scale));
    });
  }
};

template <class F>
struct ToKernelOrder {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    const auto exists = [&](int n, int k) { return n < p.shape.shape_n && k < p.shape.shape_k; };
    if (p.owns_scale(b)) p.ordered_scale(b) = exists(b.n, b.k) ? p.stored_scale(b) : 0;
    const auto code_at = [&](int n, int k) -> Code<F> {
      return exists(n, k) ? p.load_code(p.stored_row(b, n), k) : 0;
    };
    for (int k = b.k; k < b.k + p.kSize; k += kSliceK)
      p.order.write_slice(p.ordered_values(b), b.half, b.n, k, code_at);
  }
};

template <class F>
struct ToStoredForm {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    if (p.owns_scale(b)) p.stored_scale(b) = p.ordered_scale(b);
    uint8_t* row = p.stored_row(b, b.n);
    p.for_each_slice(b, [&](const Code<F>* codes, int first, int end) {
      for (int k = first; k < end; ++k) p.store_code(row, k, codes[k - first]);
    });
  }
};

template <class F>
struct Decode {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    const float factor = F::factor(p.ordered_scale(b));
    p.for_each_slice(b, [&](const Code<F>* codes, int first, int end) {
      p.for_each_float(b, first, end, [&](auto type, auto& bits, int k) {
        bits = type.narrow(F::decode(codes[k - first]) * factor);
      });
    });
  }
};

// for_each(step, count) must call step(i) for each i below count, after all earlier steps.
template <class ForEach>
Status convert(const ConversionParams& params, ForEach&& for_each) {
  return with_quantized_format(params.format, [&](auto format) {
    using F = decltype(format);
    const Blocks<F> blocks(params, params.conversion == Conversion::kOrder);
    const auto run = [&](const auto& step) { return for_each(step, blocks.count()); };
    if (params.conversion == Conversion::kOrder) return run(ToKernelOrder<F>{blocks});
    if (params.conversion == Conversion::kStore) return run(ToStoredForm<F>{blocks});
    if (params.conversion == Conversion::kDequantize) return run(Decode<F>{blocks});
    return first_failure(
        {run(FindExtremes<F>{blocks}), run(FindScales<F>{blocks}), run(Encode<F>{blocks})});
  });
}

}  // namespace paddle_moe::conversion
