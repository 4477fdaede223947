#include "kernels/routing/destinations.h"

namespace paddle_moe {

Status run(const DestinationParams& p, const Cpu&) {
  for (int i = 0; i < p.count(); ++i) p(i);
  return {};
}

Status run(const PlaceParams& p, const Cpu&) {
  for (int i = 0; i < p.destinations.all_slots(); ++i) {
    const SlotTarget to = p.place(i);
    if (p.pair_counts && to.rank >= 0) p.pair_counts[to.rank] += to.pairs;
  }
  return {};
}

}  // namespace paddle_moe
