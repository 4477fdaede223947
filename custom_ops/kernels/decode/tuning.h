// How a call is divided into tasks, by rules on its shape and the card. The rules were fitted on an
// H100 and an H200.
//
// One SM takes in only about 55 bytes a nanosecond, and less if its neighbours are busy, so the
// memory is used in full only while most SMs have a task.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/common/launch.cuh"
#include "kernels/decode/params.h"
#include "kernels/formats/formats.h"
#include "kernels/formats/sm80_stages.h"

namespace paddle_moe::decode {

// Parts of up to this size are zeroed, which spares their counter and its fence.
constexpr size_t kMostZeroedBytes = 512 * 1024;

// Past 128 tokens the grouped GEMMs are faster, but their launches take 7 µs more. That shows while
// the weights are small, and an expert's rows mostly fit one batch.
inline bool beats_grouped_gemms(const DecodeParams& p) {
  const int64_t experts = p.routed.experts;
  return p.tokens <= 128 || (experts * p.hidden * p.routed.intermediate <= 1 << 26 &&
                             p.tokens * p.top_k <= experts * kMostBatchRows);
}

class Tuning {
 public:
  Tuning(const DecodeParams& p, const Gpu& gpu, Backend backend)
      : p_(p),
        sms_(gpu.sm_count),
        is_hopper_(backend == Backend::kSm90),
        is_batch_invariant_(gpu.is_batch_invariant) {
    const float chosen = std::min(float(p.top_k) / p.routed.experts, 1.f);
    const float idle = std::pow(1.f - chosen, float(p.tokens));
    busy_experts_ = std::max<int>(std::lround(p.routed.experts * (1.f - idle)), 1);
    tile_ = wide_tile(with_format(p.routed.w_in.format, [](auto f) { return decltype(f)::kBits; }));
    batch_rows_ = p.tokens;
    is_hopper_ ? fit_hopper() : fit_sm80(usable_shared_bytes(gpu));
  }

  TileShape tile() const { return tile_; }
  int blocks_per_sm() const { return blocks_per_sm_; }
  int batch_rows() const {
    return std::min(ceil_div(batch_rows_, kBatchRowStep) * kBatchRowStep, kMostBatchRows);
  }

  // Whether latencies matter more than the memory's speed does.
  bool is_short() const {
    return first_steps() * step_bytes() < int64_t{512} * 1024 * sms_ / blocks_per_sm_;
  }

  Partition partition(const DecodeExperts& stack) const {
    if (stack.experts == 0) return {};
    Partition partition{{first_tiles(stack), second_tiles()},
                        {steps(p_.hidden), steps(stack.intermediate)}};
    partition.split_steps[0] = ceil_div(partition.steps[0], first_splits());
    partition.split_steps[1] = second_split_steps(stack);
    for (int i = 0; i < 2; ++i)
      partition.splits[i] = ceil_div(partition.steps[i], partition.split_steps[i]);
    partition.split_tiles = partition.split_steps[1] * tile_.step_k / tile_n(stack);
    return partition;
  }

  // The steps that a Hopper block may have in flight. More than the memory's latency needs would
  // delay every fence and counter, and the second GEMM of a short call waits for those.
  int window(int gemm) const {
    if (gemm == 1 && has_few_long_seconds()) return kHopperSharedBytes / step_bytes();
    const int64_t second_bytes =
        int64_t{busy_experts_} * second_tiles() * steps(p_.routed.intermediate) * step_bytes();
    const int short_kilobytes = p_.tokens * p_.top_k <= 16 ? 400 : 192;  // of each SM
    const bool has_short_second = second_bytes <= int64_t{sms_} * short_kilobytes * 1024;
    const int bytes = (gemm == 0 ? 96 : (has_short_second ? 32 : 64)) * 1024;
    return std::max((bytes + step_bytes() / 2) / step_bytes(), 1);
  }

 private:
  // Wide tiles stream 3% faster, but end less evenly.
  void fit_hopper() {
    constexpr int kLeastWideStepsPerSm = 56;
    if (!p_.routed.w_in.is_quantized() &&
        (first_steps() < kLeastWideStepsPerSm * sms_ || has_few_long_seconds()))
      tile_ = narrow_tile();
    if (is_batch_invariant_ && holds_zero_points())
      batch_rows_ = std::max(batch_rows_, kLeastGroupedWgmmaRows);
  }

  bool holds_zero_points() const {
    return with_format(p_.routed.w_in.format,
                       [](auto f) { return kMayHaveZeroPoints<decltype(f)>; });
  }

  // A batch-invariant call splits no K. So a few SMs may have to read all of the second GEMM.
  bool has_few_long_seconds() const {
    return is_batch_invariant_ && busy_experts_ * second_tiles() < sms_ &&
           steps(p_.routed.intermediate) * step_bytes() >= 1 << 20;
  }

  // Shared memory is scarce, so a batch has room for only three times an expert's mean rows. A
  // second block helps to dequantise, but with few weights it only makes more tasks.
  void fit_sm80(int shared_bytes) {
    constexpr int kLeastBytesPerSm = 160 * 1024;
    tile_.step_k = sm80::narrow_step_k(tile_.weight_bits, quantizes_input(p_.routed.w_in.format));
    batch_rows_ = std::min(p_.tokens, ceil_div(3 * p_.tokens * p_.top_k, p_.routed.experts));
    // Quantised rows take two lines, so two stages of more would leave no room for the plan.
    if (quantizes_input(p_.routed.w_in.format) && shared_bytes <= sm80::kLeastSharedBytes)
      batch_rows_ = std::min(batch_rows_, kMostBatchRows / 2);
    if (tile_.weight_bits != 4) return;
    batch_rows_ = std::min(batch_rows_, sm80::most_rows_of_two_blocks(holds_zero_points()));
    if (first_steps() * step_bytes() >= kLeastBytesPerSm * sms_) blocks_per_sm_ = 2, sms_ *= 2;
  }

  int64_t first_steps() const { return int64_t{first_tasks()} * steps(p_.hidden); }
  int step_bytes() const { return tile_.step_bytes(); }
  int steps(int shape_k) const { return ceil_div(shape_k, tile_.step_k); }

  int tile_n(const DecodeExperts& stack) const {
    return tile_.columns() / (is_gated(stack.activation) ? 2 : 1);
  }
  int first_tiles(const DecodeExperts& stack) const {
    return ceil_div(stack.intermediate, tile_n(stack));
  }
  int second_tiles() const { return ceil_div(p_.hidden, tile_.columns()); }
  int first_tasks() const {
    return busy_experts_ * first_tiles(p_.routed) + first_tiles(p_.shared);
  }

  // The first GEMM is split only where many SMs would idle. The splits make one round of tasks if
  // those are short. Otherwise they make two rounds, or three if two would still leave many SMs
  // idle.
  int first_splits() const {
    const int tasks = first_tasks();
    if (is_batch_invariant_ || p_.tokens > kMostSplitRows || 4 * tasks > 3 * sms_) return 1;
    const bool is_one_round = 2 * tasks <= sms_ || steps(p_.hidden) <= 8;
    const int rounds = is_one_round ? 1 : (3 * tasks <= 2 * sms_ ? 2 : 3);
    return std::clamp(std::min(rounds * sms_ / tasks, steps(p_.hidden) / 2), 1, kMostFirstSplits);
  }

  // Each SM gets one task, whose weights arrive while it waits for the activations. If they would
  // not fit its shared memory it gets two tasks, so that all SMs end closer together. On sm80 the
  // pause between two tasks costs more than that gains.
  int second_split_steps(const DecodeExperts& stack) const {
    constexpr int kLeastTaskBytes = 64 * 1024;
    const int all = steps(stack.intermediate),
              most = std::max(all / (kLeastTaskBytes / step_bytes()), 1);
    const int multiple = ceil_div(tile_n(stack), tile_.step_k);  // a tile feeds one split
    if (is_batch_invariant_) return ceil_div(all, multiple) * multiple;
    const auto steps_for = [&](int tasks_per_sm) {
      const int splits =
          std::clamp(tasks_per_sm * sms_ / (busy_experts_ * second_tiles()), 1, most);
      return ceil_div(all, splits * multiple) * multiple;
    };
    return steps_for(is_hopper_ && steps_for(1) * step_bytes() > kHopperSharedBytes ? 2 : 1);
  }

  const DecodeParams& p_;
  int sms_;  // An SM with two blocks counts twice.
  bool is_hopper_, is_batch_invariant_;
  int batch_rows_, blocks_per_sm_ = 1;
  int busy_experts_;  // if tokens choose at random
  TileShape tile_;
};

}  // namespace paddle_moe::decode
