#include "kernels/routing/segments.h"

#include <cstring>

namespace paddle_moe {

Status check_counts(Integers counts, int experts, int rows) {
  int64_t sum = 0;
  for (int e = 0; e < experts; ++e) {
    sum += bounded_count(counts[e], rows);
    if (sum <= rows) continue;
    const std::string entry = "counts[" + std::to_string(e) + "] = " + std::to_string(counts[e]);
    if (counts[e] < 0) return {"counts must not be negative, got " + entry};
    return {"counts must sum to at most the " + std::to_string(rows) + " rows of x, but " + entry +
            " goes past them"};
  }
  return {};
}

Status run(const SegmentParams& p, const Cpu&) {
  if (Status status = check_counts(p.given_counts, p.experts, p.rows); !status.ok()) return status;
  int used_rows = 0;
  for (int e = 0; e < p.experts; ++e) {
    p.starts[e] = used_rows;
    used_rows += p.counts[e] = p.given_counts[e];
  }
  const int64_t row_bytes = int64_t{p.width} * size_of(p.out.dtype);
  std::memset(static_cast<char*>(p.out.data) + used_rows * row_bytes, 0,
              (p.rows - used_rows) * row_bytes);
  return {};
}

}  // namespace paddle_moe
