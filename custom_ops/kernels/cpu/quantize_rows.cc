#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/formats/quantized_rows.h"

namespace paddle_moe {

Status run(const QuantizeRowsParams& p, const Cpu&) {
  const int blocks = ceil_div(p.width, kScaleBlock);
  return cpu::parallel_for(int64_t{p.rows} * blocks, 256, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t row = block / blocks;
      const int first = block % blocks * kScaleBlock, size = lesser(p.width - first, kScaleBlock);
      float values[kScaleBlock] = {}, greatest = 0.f;
      cpu::read(p.x, row * p.width + first, size, values);
      for (float value : values) greatest = fabsf(value) > greatest ? fabsf(value) : greatest;
      const float factor =
          1.f / (p.out.scales.at(row, block % blocks) = row_scale_for(greatest, p.out.is_ue8m0));
      for (float& value : values) value *= factor;
      cpu::write(values, quantized_width(size), {p.out.values, DType::kFloat8E4m3},
                 row * quantized_width(p.width) + first);
    }
  });
}

}  // namespace paddle_moe
