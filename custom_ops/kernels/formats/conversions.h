// Conversions between floats, the stored form and kernel order. Each is a step that the CPU and the
// GPU call for every number below items(), so both give the same bits.
#pragma once

#include "kernels/formats/fp8/rows.h"
#include "kernels/formats/stored.h"

namespace paddle_moe {

// The one further from zero; of a pair ±a, the negative. NaN wins.
MOE_HOST_DEVICE float more_extreme(float a, float b) {
  return b != b || fabsf(b) > fabsf(a) || (b == -a && b < 0) ? b : a;
}

// int4 maps the extreme to −8, so its scale may be negative. That uses all 16 codes, and has a
// fifth less squared error than ±7. No scale is nearer to zero than FLT_MIN.
MOE_HOST_DEVICE float weight_scale(Format format, float extreme) {
  if (!(fabsf(extreme) <= FLT_MAX)) return NAN;
  if (format == Format::kFp8) return fp8_scale(fabsf(extreme));
  const float scale = format == Format::kInt8 ? fabsf(extreme) / 127.f : extreme / -8.f;
  return fabsf(scale) < FLT_MIN ? FLT_MIN : scale;
}

MOE_HOST_DEVICE uint8_t encode(Format format, float weight, float scale) {
  if (scale != scale) return 0;
  if (format == Format::kFp8) return codec::E4m3::narrow(weight * (1.f / scale));
  const int code = rintf(weight / scale);
  return format == Format::kInt8 ? code & 255 : lesser(code, 7) & 15;
}

struct FindExtremes {
  StoredForm form;
  Floats w;         // [E,in,out]
  float* extremes;  // one a strand

  int64_t items() const { return form.block_count(form.shape_n); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, form.shape_n);
    codec::with_dtype(w.dtype, [&](auto type) {
      const auto* bits =
          static_cast<const typename decltype(type)::Bits*>(w.data) + form.float_index(s);
      float extreme = 0.f;
      for (int64_t i = 0, size = form.length(s); i < size; ++i) {
        extreme = more_extreme(extreme, type.widen(bits[i * form.outputs()]));
      }
      extremes[number] = extreme;
    });
  }
};

struct FindScales {
  StoredForm form;
  const float* extremes;
  float* scales;

  int64_t items() const { return form.block_count(form.shape_n); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, form.shape_n);
    if (!form.owns_scale(s)) return;
    const int shape_n = lesser(form.scale_n(), form.shape_n - s.n);
    float extreme = 0.f;
    for (int64_t block = 0; block < form.blocks() / form.scale_columns(); ++block) {
      for (int i = 0; i < shape_n; ++i) {
        extreme = more_extreme(extreme, extremes[number + block * form.outputs() + i]);
      }
    }
    scales[form.scale_index(s)] = weight_scale(form.format, extreme);
  }
};

struct EncodeWeights {
  StoredForm form;
  Floats w;
  const float* scales;
  uint8_t* values;

  int64_t items() const { return form.block_count(form.shape_n); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, form.shape_n);
    const float scale = scales[form.scale_index(s)];
    codec::with_dtype(w.dtype, [&](auto type) {
      const auto* bits =
          static_cast<const typename decltype(type)::Bits*>(w.data) + form.float_index(s);
      form.write(values, s, [&](int64_t i) {
        return encode(form.format, type.widen(bits[i * form.outputs()]), scale);
      });
    });
  }
};

// All experts' quantised weights, in either order.
struct QuantizedArrays {
  uint8_t* values;
  float* scales;
};

// A strand in kernel order.
struct OrderedBlock {
  KernelOrder order;
  WeightBlock s;

  MOE_HOST_DEVICE int64_t bit(int i) const {
    return 8 * s.expert * order.bytes() + order.bit(s.half, s.n, s.first() + i);
  }

  MOE_HOST_DEVICE int64_t scale_index() const {
    return s.expert * order.scales() + order.scale_index(s.half, s.n, s.first());
  }
};

// Its strands cover the padding too.
struct ToKernelOrder {
  StoredForm form;
  QuantizedArrays stored, ordered;

  MOE_HOST_DEVICE int padded_n() const {
    if (form.format == Format::kFp8) return form.shape_n;
    return form.kernel_order().tiles() * KernelOrder::kTileColumns / form.halves;
  }

  int64_t items() const { return form.block_count(padded_n()); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, padded_n());
    const OrderedBlock target{form.kernel_order(), s};
    if (form.owns_scale(s)) {
      ordered.scales[target.scale_index()] =
          s.n < form.shape_n ? stored.scales[form.scale_index(s)] : 0.f;
    }
    // In int4, features f and f + 8 share their bytes, which the former writes.
    if (target.bit(0) % 8 != 0) return;
    const int64_t first = form.byte_index(s), length = form.length(s);
    const auto code = [&](int64_t later, int i) {
      if (s.n + later >= form.shape_n || i >= length) return uint8_t{0};
      return form.code(stored.values + first + later * form.row_bytes(), i);
    };
    const int size = form.format == Format::kFp8 ? fp8_width(length) : kScaleBlock;
    for (int i = 0; i < size; ++i) {
      const int partner = form.format == Format::kInt4 ? code(8, i) : 0;
      ordered.values[target.bit(i) >> 3] = code(0, i) | partner << 4;
    }
  }
};

struct ToStoredForm {
  StoredForm form;
  QuantizedArrays ordered, stored;

  int64_t items() const { return form.block_count(form.shape_n); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, form.shape_n);
    const OrderedBlock source{form.kernel_order(), s};
    if (form.owns_scale(s)) {
      stored.scales[form.scale_index(s)] = ordered.scales[source.scale_index()];
    }
    form.write(stored.values, s,
               [&](int i) { return code_at(form.format, ordered.values, source.bit(i)); });
  }
};

struct DecodeWeights {
  StoredForm form;
  QuantizedArrays ordered;
  MutableFloats w;  // [E,in,out]

  int64_t items() const { return form.block_count(form.shape_n); }

  MOE_HOST_DEVICE void operator()(int64_t number) const {
    const WeightBlock s = form.block_at(number, form.shape_n);
    const OrderedBlock source{form.kernel_order(), s};
    const float scale = ordered.scales[source.scale_index()];
    codec::with_dtype(w.dtype, [&](auto type) {
      auto* bits = static_cast<typename decltype(type)::Bits*>(w.data) + form.float_index(s);
      for (int64_t i = 0, size = form.length(s); i < size; ++i) {
        const uint8_t code = code_at(form.format, ordered.values, source.bit(i));
        bits[i * form.outputs()] = type.narrow(decode(form.format, code) * scale);
      }
    });
  }
};

// Drops the padding of Fp8Rows.
struct TrimRows {
  const uint8_t* padded;  // [rows,fp8_width(width)]
  uint8_t* values;        // [rows,width]
  int rows, width;

  int64_t items() const { return int64_t{rows} * width; }

  MOE_HOST_DEVICE void operator()(int64_t i) const {
    values[i] = padded[i / width * fp8_width(width) + i % width];
  }
};

template <class Step>
struct Conversion {
  Step step;
};

template <class Step>
Conversion(Step) -> Conversion<Step>;

template <class Step>
Status run(const Conversion<Step>& conversion, const Cpu& cpu);
template <class Step>
Status run(const Conversion<Step>& conversion, const Gpu& gpu);

#define MOE_INSTANTIATE_CONVERSIONS(Target)                             \
  template Status run(const Conversion<FindExtremes>&, const Target&);  \
  template Status run(const Conversion<FindScales>&, const Target&);    \
  template Status run(const Conversion<EncodeWeights>&, const Target&); \
  template Status run(const Conversion<ToKernelOrder>&, const Target&); \
  template Status run(const Conversion<ToStoredForm>&, const Target&);  \
  template Status run(const Conversion<DecodeWeights>&, const Target&); \
  template Status run(const Conversion<TrimRows>&, const Target&)

}  // namespace paddle_moe
