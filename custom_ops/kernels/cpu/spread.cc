#include "kernels/rows/spread.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {
namespace {

void spread_weighted(const SpreadParams& p, int64_t token) {
  std::vector<float> x(p.width), values(p.width);
  cpu::read(p.x, token * p.width, p.width, x.data());
  for (int k = 0; k < p.map.choices; ++k) {
    const int64_t row = p.map.row(token, k), pair = token * p.map.choices + k;
    float weight, dot = 0.f;
    if (row >= 0) {
      cpu::read(p.weights, pair, 1, &weight);
      for (int i = 0; i < p.width; ++i) values[i] = weight * x[i];
      cpu::write(values.data(), p.width, {p.rows, p.x.dtype}, row * p.width);
    }
    if (row >= 0 && p.dot_rows) {
      cpu::read({p.dot_rows, p.x.dtype}, row * p.width, p.width, values.data());
      dot = std::inner_product(x.begin(), x.end(), values.begin(), 0.0);
    }
    if (p.dots.data) cpu::write(&dot, 1, p.dots, pair);
  }
}

}  // namespace

Status run(const SpreadParams& p, const Cpu&) {
  const int64_t bytes = int64_t{p.width} * size_of(p.x.dtype);
  char* rows = static_cast<char*>(p.rows);
  for (int row = 0; p.row_pairs && row < p.map.rows; ++row) {
    if (p.is_spare(row)) std::memset(rows + row * bytes, 0, bytes);
  }
  return cpu::parallel_for(p.map.tokens, 32, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      if (p.weights.data) {
        spread_weighted(p, token);
        continue;
      }
      for (int k = 0; k < p.map.choices; ++k) {
        const int row = p.map.row(token, k);
        if (row < 0) continue;
        std::memcpy(rows + row * bytes, static_cast<const char*>(p.x.data) + token * bytes, bytes);
      }
    }
  });
}

Status run(const InvertParams& p, const Cpu&) {
  for (int pair = 0; pair < p.map.tokens * p.map.choices; ++pair) p.record(pair);
  return {};
}

}  // namespace paddle_moe
