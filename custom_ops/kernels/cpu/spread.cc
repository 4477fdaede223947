#include "kernels/rows/spread.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {
namespace {

void spread_weighted(const SpreadParams& p, int64_t token) {
  const int choices = p.map.choices;
  std::vector<float> x(p.width), values(p.width), weights(choices), dots(choices);
  cpu::read(p.x, token * p.x_stride(), p.width, x.data());
  cpu::read(p.weights, token * choices, choices, weights.data());
  float total = 0.f, mean = 0.f;
  for (int k = 0; p.normalize && k < choices; ++k) {
    if (p.map.row(token, k) >= 0) total += weights[k];
  }
  for (int k = 0; k < choices; ++k) {
    const int64_t row = p.map.row(token, k);
    if (row < 0) continue;
    const float weight = total > 0.f ? weights[k] / total : weights[k];
    for (int i = 0; i < p.width; ++i) values[i] = weight * x[i];
    if (p.rows) cpu::write(values.data(), p.width, {p.rows, p.x.dtype}, row * p.row_stride());
    if (!p.dot_rows) continue;
    cpu::read({p.dot_rows, p.x.dtype}, row * p.row_stride(), p.width, values.data());
    dots[k] = std::inner_product(x.begin(), x.end(), values.begin(), 0.0);
    mean += weight * dots[k];
  }
  for (int k = 0; total > 0.f && k < choices; ++k) {
    if (p.map.row(token, k) >= 0) dots[k] = (dots[k] - mean) / total;
  }
  if (p.dots.data) cpu::write(dots.data(), choices, p.dots, token * choices);
}

}  // namespace

Status run(const SpreadParams& p, const Cpu&) {
  const int64_t size = size_of(p.x.dtype), bytes = p.width * size;
  const auto row_at = [&](int row) {
    return static_cast<char*>(p.rows) + row * p.row_stride() * size;
  };
  for (int row = 0; p.row_pairs && row < p.row_count(); ++row) {
    if (p.is_spare(row)) std::memset(row_at(row), 0, bytes);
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
        std::memcpy(row_at(row), static_cast<const char*>(p.x.data) + token * p.x_stride() * size,
                    bytes);
      }
    }
  });
}

Status run(const SortParams& p, const Cpu& cpu) {
  const PlanParams& plan = p.plan;
  if (const Status status = run(plan, cpu); !status.ok()) return status;
  if (!plan.within_expert) {
    const int64_t bytes = int64_t{p.copy.width} * size_of(p.copy.x.dtype);
    const int used = std::count_if(plan.positions, plan.positions + plan.pairs,
                                   [](int position) { return position >= 0; });
    std::fill_n(static_cast<char*>(p.copy.rows) + used * bytes, (plan.limit - used) * bytes, 0);
  }
  return run(p.copy, cpu);
}

Status run(const InvertParams& p, const Cpu&) {
  for (int pair = 0; pair < p.map.tokens * p.map.choices; ++pair) p.record(pair);
  return {};
}

}  // namespace paddle_moe
