#include "kernels/routing/expert_choice.h"

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/ranking.h"

namespace paddle_moe {

Status run(const ExpertChoiceParams& p, const Cpu&) {
  const Status status =
      cpu::parallel_for(p.sequences * p.length, 64, [&](int64_t begin, int64_t end) {
        std::vector<float> logits(p.experts);
        for (int64_t token = begin; token < end; ++token) {
          cpu::read(p.gate, token * p.experts, p.experts, logits.data());
          std::transform(logits.begin(), logits.end(), p.probabilities + token * p.experts,
                         cpu::softmax(logits));
        }
      });
  if (!status.ok()) return status;
  return cpu::parallel_for(p.sequences * p.experts, 1, [&](int64_t list, int64_t) {
    std::vector<uint32_t> keys(p.length);
    for (int token = 0; token < p.length; ++token) keys[token] = p.key(list, token);
    const std::vector<int> order = cpu::best_first(keys, lesser(p.length, p.capacity));
    for (int rank = 0; rank < p.ranks(); ++rank)
      p.record(list, rank, rank < p.length ? order[rank] : 0);
  });
}

}  // namespace paddle_moe
