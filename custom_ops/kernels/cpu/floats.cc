#include "kernels/cpu/floats.h"

#include "kernels/common/codecs.h"

namespace paddle_moe::cpu {

void read(Floats source, int64_t offset, int64_t size, float* target) {
  codec::with_dtype(source.dtype, [&](auto format) {
    const auto* bits = static_cast<const typename decltype(format)::Bits*>(source.data) + offset;
    for (int64_t i = 0; i < size; ++i) target[i] = format.widen(bits[i]);
  });
}

void write(const float* source, int64_t size, MutableFloats target, int64_t offset) {
  codec::with_dtype(target.dtype, [&](auto format) {
    auto* bits = static_cast<typename decltype(format)::Bits*>(target.data) + offset;
    for (int64_t i = 0; i < size; ++i) bits[i] = format.narrow(source[i]);
  });
}

}  // namespace paddle_moe::cpu
