// Which ranks a token goes to, and its row in the message to each.
//
// A token has a slot for each rank or for each choice, whichever are fewer. It uses one slot for
// each rank that holds any of its experts.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct SlotTarget {
  int rank;   // or −1
  int pairs;  // of the token, on that rank
};

struct Destinations {
  Integers expert_ids;  // [T,K]
  int tokens, top_k, experts, ranks;

  MOE_HOST_DEVICE int slots() const { return lesser(ranks, top_k); }
  MOE_HOST_DEVICE int all_slots() const { return tokens * slots(); }

  // Rank r's experts start at ⌈r · E / R⌉.
  MOE_HOST_DEVICE int owner(int token, int choice) const {
    const int64_t id = expert_ids[token * top_k + choice];
    return id >= 0 && id < experts ? int(id) * ranks / experts : -1;
  }

  MOE_HOST_DEVICE SlotTarget operator[](int index) const {
    const int token = index / slots(), slot = index % slots();
    const bool is_by_rank = ranks <= top_k;
    const int rank = is_by_rank ? slot : owner(token, slot);
    int pairs = 0;
    bool is_repeat = false;
    for (int choice = 0; choice < top_k; ++choice) {
      const bool is_there = owner(token, choice) == rank;
      pairs += is_there, is_repeat |= is_there && !is_by_rank && choice < slot;
    }
    return rank < 0 || pairs == 0 || is_repeat ? SlotTarget{-1, 0} : SlotTarget{rank, pairs};
  }
};

// What a rank tells the others of its call.
struct CallHeader {
  int32_t tokens, top_k, experts, hidden_size, dtype, flags;
};

// This step comes before the plan, which sorts the slots by rank.
struct DestinationParams {
  Destinations destinations;
  int32_t* ranks;        // [T,slots]
  int32_t* pair_counts;  // [R] are zeroed
  CallHeader* header;    // gets `call`, which thus reaches the GPU with no copy from the host
  CallHeader call;

  MOE_HOST_DEVICE int count() const { return destinations.all_slots() + destinations.ranks; }

  MOE_HOST_DEVICE void operator()(int i) const {
    const int rank = i - destinations.all_slots();
    if (rank < 0) ranks[i] = destinations[i].rank;
    if (rank >= 0) pair_counts[rank] = 0;
    if (rank == 0) *header = call;
  }
};

// This step comes after the plan. It leaves a row of no token before each rank's rows, because
// Paddle 2.6 refuses an empty part of an all-to-all.
//
// With `max_tokens` there is no plan: each rank gets that many rows, and a token keeps its place.
struct PlaceParams {
  Destinations destinations;
  int max_tokens;
  int32_t* positions;    // [T,slots]: the plan's, and then each slot's row, or −1
  int32_t* row_slots;    // for SpreadParams::row_pairs
  int32_t* pair_counts;  // [R], optional: each rank's pairs are added

  MOE_HOST_DEVICE SlotTarget place(int index) const {
    const SlotTarget to = destinations[index];
    int row = -1;
    if (to.rank >= 0) {
      row = max_tokens ? to.rank * max_tokens + index / destinations.slots()
                       : positions[index] + to.rank + 1;
      row_slots[row] = index;
    }
    positions[index] = row;
    return to;
  }
};

Status run(const DestinationParams& params, const Cpu& cpu);
Status run(const DestinationParams& params, const Gpu& gpu);
Status run(const PlaceParams& params, const Cpu& cpu);
Status run(const PlaceParams& params, const Gpu& gpu);

}  // namespace paddle_moe
