// Select, for expert choice: in each sequence, each expert takes the tokens of greatest softmax
// probability, the earlier one on ties.
#pragma once

#include "kernels/routing/route.h"

namespace paddle_moe {

// The output is either `weights` and `token_ids`, or `expert_ids`. With `expert_ids`, the kernel
// also copies `dweights`, if given, to `dprobabilities`.
struct ExpertChoiceParams {
  Floats gate;           // [B,S,E] logits
  Mask mask;             // [B,S]
  float* probabilities;  // [B,S,E]
  float* weights;        // [B,E,capacity] best first, 0 where too few tokens remain
  int32_t* token_ids;    // [B,E,capacity] within the sequence, or −1
  int32_t* expert_ids;   // [B,S,E] for the plan: e if expert e took the token, or −1
  void* scratch;         // scratch_bytes()
  int sequences;
  int length;
  int experts;
  int capacity;
  const float* dweights;  // like `weights`
  float* dprobabilities;  // [B,S,E] the same values by token; unwritten where not taken

  // A list is one expert's view of one sequence, numbered b·E + e.
  MOE_HOST_DEVICE int64_t entry(int64_t list, int token) const {
    return (list / experts * length + token) * experts + list % experts;
  }

  MOE_HOST_DEVICE bool is_padding(int64_t list, int token) const {
    return mask.is_padding(list / experts * length + token);
  }

  MOE_HOST_DEVICE uint32_t key(int64_t list, int token) const {
    return is_padding(list, token) ? kUnavailable : order_key(probabilities[entry(list, token)]);
  }

  // Records a list's `rank`-th best token. Ranks from `length` on have none.
  MOE_HOST_DEVICE void record(int64_t list, int rank, int token) const {
    const bool taken = rank < lesser(length, capacity) && !is_padding(list, token);
    if (expert_ids) {
      if (rank < length) expert_ids[entry(list, token)] = taken ? list % experts : -1;
      if (taken && dweights) dprobabilities[entry(list, token)] = dweights[list * capacity + rank];
    } else if (rank < capacity) {
      weights[list * capacity + rank] = taken ? probabilities[entry(list, token)] : 0.f;
      token_ids[list * capacity + rank] = taken ? token : -1;
    }
  }

  MOE_HOST_DEVICE int ranks() const { return expert_ids || capacity < length ? length : capacity; }
};

inline size_t scratch_bytes(const ExpertChoiceParams&, const Cpu&) { return 0; }
size_t scratch_bytes(const ExpertChoiceParams& params, const Gpu& gpu);

Status run(const ExpertChoiceParams& params, const Cpu& cpu);
Status run(const ExpertChoiceParams& params, const Gpu& gpu);

}  // namespace paddle_moe
