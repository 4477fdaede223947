#include "kernels/routing/segments.h"

#include <algorithm>

namespace paddle_moe {

Status check_counts(const SegmentParams& p) {
  int64_t sum = 0;
  for (int e = 0; e < p.experts; ++e) {
    sum += p.bounded_count(e);
    if (sum <= p.rows) continue;
    const int64_t count = p.given_counts[e];
    const std::string entry = "counts[" + std::to_string(e) + "] = " + std::to_string(count);
    if (count < 0) return {"counts must not be negative, got " + entry};
    if (p.masked())
      return {"counts must be at most M = " + std::to_string(p.capacity) + ", got " + entry};
    return {"counts must sum to at most the " + std::to_string(p.rows) + " rows of x, but " +
            entry + " goes past them"};
  }
  return {};
}

Status run(const SegmentParams& p, const Cpu&) {
  if (Status status = check_counts(p); !status.ok()) return status;
  int used_rows = 0;
  for (int e = 0; e < p.experts; ++e) {
    p.starts[e] = p.masked() ? e * p.capacity : used_rows;
    used_rows += p.counts[e] = p.given_counts[e];
  }
  const int64_t row_bytes = int64_t{p.width} * size_of(p.out.dtype);
  const auto zero = [&](int first, int end) {
    std::fill_n(static_cast<char*>(p.out.data) + first * row_bytes, (end - first) * row_bytes, 0);
  };
  if (!p.masked()) zero(used_rows, p.rows);
  for (int e = 0; p.masked() && p.zero_masked && e < p.experts; ++e)
    zero(p.starts[e] + p.counts[e], p.starts[e] + p.capacity);
  return {};
}

Status run(const SlotParams& p, const Cpu&) {
  for (int64_t e = 0, end = 0; e < p.experts; ++e) p.ends[e] = end += p.count(e);
  for (int pair = 0; pair < p.pairs; ++pair) {
    p.slots[pair] = p.slot(p.expert_ids[pair], p.offsets[pair], p.ends);
  }
  return {};
}

}  // namespace paddle_moe
