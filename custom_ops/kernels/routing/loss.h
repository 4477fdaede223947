// The router's auxiliary losses, as one weighted sum, and its gradient.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct LossOptions {
  bool sigmoid;  // or softmax
  float balance;
  float sequence;
  float z;
};

// How many tokens, and how many pairs of each expert, a sequence or the whole batch has.
struct Tally {
  int32_t* cells;

  MOE_HOST_DEVICE int32_t& tokens() const { return cells[0]; }
  MOE_HOST_DEVICE int32_t& pairs(int expert) const { return cells[1 + expert]; }
};

// What the loss and its gradient both read.
struct LossInputs {
  Floats logits;  // [T,E]
  int sequences;
  int length;  // of each sequence
  int experts;
  LossOptions options;
  int32_t* summary;  // of the ids and the mask, [summary_cells()]: the tallies, then a flag a token

  MOE_HOST_DEVICE int tokens() const { return sequences * length; }
  MOE_HOST_DEVICE int64_t tally_cells() const { return 2 + (sequences + 1ll) * (experts + 1); }
  MOE_HOST_DEVICE int64_t summary_cells() const { return tally_cells() + tokens(); }

  MOE_HOST_DEVICE int32_t& nonempty_sequences() const { return summary[0]; }
  MOE_HOST_DEVICE int32_t& top_k() const { return summary[1]; }
  MOE_HOST_DEVICE Tally batch_tally() const { return {summary + 2}; }
  MOE_HOST_DEVICE Tally sequence_tally(int sequence) const {
    return {summary + 2 + (sequence + 1ll) * (experts + 1)};
  }
  MOE_HOST_DEVICE int32_t& is_padding(int64_t token) const {
    return summary[tally_cells() + token];
  }
};

// Fills the summary.
struct TallyParams {
  LossInputs in;
  Mask mask;            // [T]
  Integers expert_ids;  // [T,K], optional
  int top_k;            // 0 without expert_ids

  // The router gives padding no expert, so its ids serve as a mask too.
  MOE_HOST_DEVICE bool finds_padding(int64_t token) const {
    if (mask.is_padding(token)) return true;
    for (int k = 0; k < top_k; ++k) {
      const int64_t id = expert_ids[token * top_k + k];
      if (id >= 0 && id < in.experts) return false;
    }
    return top_k > 0;
  }
};

struct LossParams {
  LossInputs in;
  float* terms;  // scratch, [T]
  float* loss;   // one value
};

struct LossGradientParams {
  LossInputs in;
  const float* d_loss;     // one value
  MutableFloats d_logits;  // [T,E]
};

Status run(const TallyParams& params, const Cpu& cpu);
Status run(const TallyParams& params, const Gpu& gpu);
Status run(const LossParams& params, const Cpu& cpu);
Status run(const LossParams& params, const Gpu& gpu);
Status run(const LossGradientParams& params, const Cpu& cpu);
Status run(const LossGradientParams& params, const Gpu& gpu);

}  // namespace paddle_moe
