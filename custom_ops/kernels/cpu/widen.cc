#include "kernels/cpu/widen.h"

#include "kernels/formats/stored.h"

namespace paddle_moe::cpu {

void dequantize(const GemmParams& p, int expert, int half, int first, int size, float* target) {
  const KernelOrder order = p.kernel_order();
  const uint8_t* values = static_cast<const uint8_t*>(p.w.data) + expert * order.bytes();
  const float* scales = p.w_scales + expert * order.scales();
  float numbers[256];
  for (int code = 0; code < 1 << order.bits(); ++code) numbers[code] = decode(p.format, code);
  // Every block of every feature is spread alike.
  int offsets[kScaleBlock];
  for (int i = 0; i < kScaleBlock; ++i) offsets[i] = order.bit(0, 0, i);

  for (int n = first; n < first + size; ++n) {
    for (int k = 0; k < p.shape_k; k += kScaleBlock) {
      const int64_t start = order.bit(half, n, k);
      const float scale = scales[order.scale_index(half, n, k)];
      for (int i = 0, length = lesser(p.shape_k - k, kScaleBlock); i < length; ++i) {
        *target++ = scale * numbers[code_at(p.format, values, start + offsets[i])];
      }
    }
  }
}

}  // namespace paddle_moe::cpu
