// The conversions of conversions.h, for any format. Each step is a function of one block's number,
// which the CPU and the GPU both call, so that they give the same bits.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/conversions.h"

namespace paddle_moe::conversion {

// Up to block_k weights of one column, from input k on.
struct WeightBlock {
  int64_t expert;
  int half, n, k;
};

// Where a block lies in each array. Blocks are numbered [expert,k,half,n].
template <class F>
struct Blocks : ConversionParams {
  using Scale = typename F::Scale;
  static_assert(F::kBits == 4 || F::kBits == 8 || F::kBits == 12, "store_code() knows these sizes");

  Variant variant;
  typename F::Order order;
  QuantizedLayout layout;
  int block_k, k_blocks, width;

  // Kernel order also has blocks in its padding.
  Blocks(const ConversionParams& params, bool padded)
      : ConversionParams(params),
        variant(variant_of(format)),
        order(converted_order<F>(shape, variant)),
        layout(layout_of(format, shape)),
        block_k(conversion_block_k(format)),
        k_blocks(ceil_div(padded ? order.padded_k() : shape.shape_k, block_k)),
        width(padded ? order.padded_n() : shape.shape_n) {}

  int64_t count() const { return int64_t{experts} * k_blocks * shape.halves * width; }

  MOE_HOST_DEVICE WeightBlock at(int64_t number) const {
    const int64_t row = number / width, slab = row / shape.halves;
    return {slab / k_blocks, int(row % shape.halves), int(number % width),
            int(slab % k_blocks) * block_k};
  }

  MOE_HOST_DEVICE int size(const WeightBlock& b) const {
    return lesser(shape.shape_k - b.k, block_k);
  }

  MOE_HOST_DEVICE bool has_one_group() const { return !Groups<F>::inputs(variant); }  // along K
  MOE_HOST_DEVICE int group_n() const { return Groups<F>::columns(variant); }

  // Whether this is the first of the blocks that share a scale.
  MOE_HOST_DEVICE bool owns_scale(const WeightBlock& b) const {
    return b.n % group_n() == 0 && (!has_one_group() || b.k == 0);
  }

  MOE_HOST_DEVICE Group<F> stored_group(const WeightBlock& b) const {
    return {Groups<F>::load(stored.scales, scale_dtype, stored_scale_index(b)),
            variant.has_zero_points ? stored_zero_point(b) : 0};
  }

  MOE_HOST_DEVICE void store_group(const WeightBlock& b, Group<F> group) const {
    Groups<F>::store(stored.scales, scale_dtype, stored_scale_index(b), group.scale);
    if (variant.has_zero_points) stored_zero_point(b) = group.zero_point;
  }

  MOE_HOST_DEVICE Group<F> ordered_group(const WeightBlock& b) const {
    Group<F> group{Groups<F>::load(ordered.scales, scale_dtype, ordered_scale_index(b))};
    if constexpr (kMayHaveZeroPoints<F>)
      group.zero_point = order.zero_point(ordered_values(b), b.half, b.n, b.k);
    return group;
  }

  MOE_HOST_DEVICE int64_t stored_scale_index(const WeightBlock& b) const {
    const auto [rows, groups] = layout.stored_scales;
    const int64_t row = b.expert * rows + b.half * (rows / shape.halves) + b.n / group_n();
    return row * groups + (has_one_group() ? 0 : b.k / block_k);
  }

  MOE_HOST_DEVICE int64_t ordered_scale_index(const WeightBlock& b) const {
    return b.expert * layout.scales.count() + order.scale_index(b.half, b.n, b.k);
  }

  MOE_HOST_DEVICE int8_t& stored_zero_point(const WeightBlock& b) const {
    const int first = layout.stored_values[1] - layout.stored_scales[1];
    return reinterpret_cast<int8_t*>(stored_row(b, b.n))[first + b.k / block_k];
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

template <class F>
struct FindRanges {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    Range range;
    p.for_each_float(b, b.k, b.k + p.size(b),
                     [&](auto type, auto bits, int) { range.include(type.widen(bits)); });
    static_cast<Range*>(p.scratch)[number] = range;
  }
};

template <class F>
struct FindScales {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    if (!p.owns_scale(b)) return;
    const Range* ranges = static_cast<const Range*>(p.scratch) + number;
    Range range;
    for (int64_t block = 0; block < (p.has_one_group() ? p.k_blocks : 1); ++block) {
      for (int i = 0; i < lesser(p.group_n(), p.shape.shape_n - b.n); ++i) {
        const Range part = ranges[block * p.shape.columns() + i];
        range.include(part.least), range.include(part.most);
      }
    }
    const bool is_finite = fabsf(range.extreme()) <= FLT_MAX;
    p.store_group(
        b, is_finite ? Groups<F>::fit(range, p.variant, p.scale_dtype) : Group<F>{F::kNanScale});
  }
};

template <class F>
struct Encode {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    const Group<F> group = p.stored_group(b);
    const bool is_nan = F::factor(group.scale) != F::factor(group.scale);
    uint8_t* row = p.stored_row(b, b.n);
    p.for_each_float(b, b.k, b.k + p.size(b), [&](auto type, auto bits, int k) {
      p.store_code(row, k, is_nan ? 0 : Groups<F>::encode(type.widen(bits), group));
    });
  }
};

template <class F>
struct ToKernelOrder {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    const auto exists = [&](int n, int k) { return n < p.shape.shape_n && k < p.shape.shape_k; };
    const auto group_at = [&](int half, int n) {
      return exists(n, b.k) ? p.stored_group({b.expert, half, n, b.k}) : Group<F>{};
    };
    if (p.owns_scale(b)) {
      Groups<F>::store(p.ordered.scales, p.scale_dtype, p.ordered_scale_index(b),
                       group_at(b.half, b.n).scale);
    }
    if constexpr (kMayHaveZeroPoints<F>) {
      p.order.write_zero_points(p.ordered_values(b), b.half, b.n, b.k,
                                [&](int half, int n) { return group_at(half, n).zero_point; });
    }
    const auto code_at = [&](int n, int k) -> Code<F> {
      return exists(n, k) ? p.load_code(p.stored_row(b, n), k) : 0;
    };
    for (int k = b.k; k < b.k + p.block_k; k += kSliceK)
      p.order.write_slice(p.ordered_values(b), b.half, b.n, k, code_at);
  }
};

template <class F>
struct ToStoredForm {
  Blocks<F> p;

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock b = p.at(number);
    if (p.owns_scale(b)) p.store_group(b, p.ordered_group(b));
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
    if (p.counts && p.counts[b.expert] == 0) return;
    const Group<F> group = p.ordered_group(b);
    const float factor = F::factor(group.scale);
    p.for_each_slice(b, [&](const Code<F>* codes, int first, int end) {
      p.for_each_float(b, first, end, [&](auto type, auto& bits, int k) {
        bits = type.narrow((F::decode(codes[k - first]) - group.zero_point) * factor);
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
        {run(FindRanges<F>{blocks}), run(FindScales<F>{blocks}), run(Encode<F>{blocks})});
  });
}

}  // namespace paddle_moe::conversion
