// Memory loses time whenever it turns from writing to reading. So the rows that tokens read are
// fetched into L2 in bursts: the first few tokens of each burst fetch for a whole later one.
#pragma once

#include "kernels/common/prefetch.cuh"

namespace paddle_moe {

struct Bursts {
  int tokens = 0;  // of a burst: a power of two, or 0 for no bursts
  int each = 0;    // the tokens that one fetches for
  int lead = 0;    // from a burst's first token to the first that it fetches for

  // A token reads `token_bytes`.
  static Bursts of(int64_t token_bytes, int each, int burst_bytes, int lead_bytes) {
    if (token_bytes > 64 << 10) return {};
    int tokens = each;
    while (2 * tokens * token_bytes <= burst_bytes) tokens *= 2;
    return {tokens, each, static_cast<int>(lead_bytes / token_bytes) + tokens / 2};
  }

  // The first of the `each` tokens that `token` fetches for, or −1.
  __device__ __forceinline__ int64_t fetched_by(int64_t token, int all_tokens) const {
    const int in_burst = token & (tokens - 1);
    const int64_t first = token + in_burst * (each - 1) + lead;
    return in_burst * each < tokens && first + each <= all_tokens ? first : -1;
  }
};

}  // namespace paddle_moe
