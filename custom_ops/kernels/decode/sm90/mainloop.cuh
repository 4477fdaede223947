// A consumer's walk along K in one task. It releases each stage but the last.
#pragma once

#include "kernels/decode/sm90/pipeline.cuh"
#include "kernels/formats/dequantizing_sm90.cuh"

namespace paddle_moe::sm90::decode {

__device__ __forceinline__ void release_stage(Shared& shared, int stage) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
}

template <class Config>
struct Mainloop {
  using Format = typename Config::Format;

  const ExpertsParams& p;
  const Memory& memory;
  PipelineState& pipeline;
  int consumer, steps;
  // CUDA 12 would read these again in each of FP8's steps, and the step would wait for them.
  int stage_bytes = Config::kQuantizesInput ? uniform(p.stage_bytes) : p.stage_bytes;
  int lane_row = Config::kQuantizesInput ? pinned(accumulator_column()) : 0;

  __device__ __forceinline__ bool has_arrived() const {
    return has_passed(memory.shared.full[pipeline.index], pipeline.parity) &
           has_passed(memory.shared.gathered[pipeline.index], pipeline.parity);
  }

  __device__ __forceinline__ Step await_step(bool arrived = false) const {
    uint32_t stage = shared_address(memory.stages) + pipeline.index * stage_bytes;
    // Otherwise ptxas makes FP8's descriptors in every lane, and moves each to a uniform register.
    if constexpr (Config::kQuantizesInput) stage = uniform(stage);
    const Shared& shared = memory.shared;
    if (!arrived)
      wait(shared.full[pipeline.index], shared.gathered[pipeline.index], pipeline.parity);
    Step step{stage, stage + Config::kRowsAt, uint32_t(Config::line_bytes(p)),
              stage + Config::kScalesAt};
    step.variant = variant(), step.lane_row = lane_row;
    return step;
  }

  // All four matrices have the same format.
  __device__ Variant variant() const {
    if constexpr (Config::kHasFinestGroups) return {32, true};
    return p.stacks[kRoutedStack].gemms[0].params.w.variant;
  }

  template <int kN>
  __device__ __forceinline__ void with_wgmma(Accumulators& acc) const {
    using Mma = typename Format::template Mma<kN, Config::kBoxes, Config::kLines>;
    // A lone consumer's step is mostly latency, so it issues the next step before this one ends.
    constexpr int kUnfinished = Config::kConsumers == 1;
    Mma::begin(acc);
    clear_accumulators<kN / 2>(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline.advance()) {
      Step operands = await_step();
      operands.is_first = step == 0, operands.is_last = step == steps - 1;
      Mma::issue_step(operands, consumer, acc);
      cute::warpgroup_wait<kUnfinished>();
      if (kUnfinished ? step > 0 : step < steps - 1) {
        release_stage(memory.shared, kUnfinished ? pipeline.previous() : pipeline.index);
      }
    }
    cute::warpgroup_wait<0>();
    for (auto& of_box : acc) fence_accumulators<kN / 2>(of_box);
  }

  // With few rows, dequantising is all the work, and wgmma would only hold it up. So each warp
  // works alone, with mma.sync, and reads a line's weights while it dequantises the line before.
  template <int kN, class Fragments>
  __device__ __forceinline__ void with_mma_sync(Accumulators& acc) const {
    static_assert(Config::kLines == 2);
    constexpr int kUsed = kN / 2;
    Fragments lines[2][kConsumerBoxes];
    Step operands = await_step();
    read_weights(operands, 0, lines[0]);
    clear_accumulators<kUsed>(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Step current = operands;
      float scales[kConsumerBoxes][2];
      Accumulators parts = {};
      Accumulators& sums = Fragments::kHasOneScale ? acc : parts;
      uint32_t rows[kN / 8][8];
      read_rows<Fragments::kGroupsOnN>(current, 0, rows);
      read_weights(current, 1, lines[1]);
      read_step_scales<Fragments>(current, consumer, scales);
      const int stage = pipeline.index;
      const bool is_last = step == steps - 1;
      if (!is_last) pipeline.advance();  // After the last step it reads that one again, unused.
      const bool arrived = has_arrived();
      multiply_line(lines[0], rows, sums);
      read_rows<Fragments::kGroupsOnN>(current, 1, rows);
      __syncwarp();
      if (!is_last && threadIdx.x % 32 == 0) memory.shared.empty[stage].arrive();
      operands = await_step(arrived);
      read_weights(operands, 0, lines[0]);
      multiply_line(lines[1], rows, sums);
#pragma unroll
      for (int n = 0; !Fragments::kHasOneScale && n < kConsumerBoxes * kUsed; ++n) {
        const int box = n / kUsed, i = n % kUsed;
        acc[box][i] = fmaf(parts[box][i], scales[box][i / 2 % 2], acc[box][i]);
      }
    }
    if constexpr (Fragments::kHasOneScale) {
      float scales[kConsumerBoxes][2];
      read_step_scales<Fragments>(operands, consumer, scales);
      scale_accumulators<kUsed>(acc, scales);
    }
    // A row's sum is still spread over the columns of its groups.
#pragma unroll
    for (int lanes = 4 / Fragments::kGroupsOnN; lanes < 4; lanes *= 2) {
#pragma unroll
      for (int n = 0; n < kConsumerBoxes * kUsed; ++n)
        acc[n / kUsed][n % kUsed] += __shfl_xor_sync(kWholeWarp, acc[n / kUsed][n % kUsed], lanes);
    }
    // Left undefined, the other accumulators keep their registers throughout the loop, and the
    // longest loops would spill. Clearing them after every loop would delay a single token.
    if constexpr (kN > 8 && Fragments::kUnscaledGroupK > 0) {
#pragma unroll
      for (int i = kUsed; i < kMostBatchRows / 2; ++i) acc[0][i] = acc[1][i] = 0.f;
    }
    pipeline.advance();
  }

 private:
  template <class Fragments>
  __device__ __forceinline__ void read_weights(const Step& step, int line,
                                               Fragments (&boxes)[kConsumerBoxes]) const {
#pragma unroll
    for (int box = 0; box < kConsumerBoxes; ++box)
      boxes[box].read(source_of(step, true), line, consumer * kConsumerBoxes + box);
  }

  // Each load brings 32 inputs of eight columns. Those of another group get zeros.
  template <int kGroupsOnN, int kEights>
  __device__ __forceinline__ void read_rows(const Step& step, int line,
                                            uint32_t (&rows)[kEights][8]) const {
    constexpr int kRows = 8 / kGroupsOnN;
    const unsigned lane = threadIdx.x % 32, row = lane % kRows;
#pragma unroll
    for (int n = 0; n < 2 * kEights; ++n) {
      const uint32_t address = step.rows + line * step.line_bytes + (n / 2 * 8 + row) * kLineBytes +
                               16 * ((n % 2 * 4 + lane / 8) ^ row);
      const bool is_of_group = lane % 8 / kRows == (2 * line + n) % kGroupsOnN;
      load_matrices(is_of_group ? address : shared_address(&memory.shared.zeros),
                    rows[n / 2] + n % 2 * 4);
    }
  }

  template <class Fragments, int kEights>
  __device__ __forceinline__ static void multiply_line(const Fragments (&boxes)[kConsumerBoxes],
                                                       const uint32_t (&rows)[kEights][8],
                                                       Accumulators& sums) {
    constexpr int kGroupK = Fragments::kUnscaledGroupK;
    Accumulators of_group = {};
#pragma unroll
    for (int n = 0; n < 4 * kConsumerBoxes; ++n) {
      const int k = n / kConsumerBoxes, box = n % kConsumerBoxes;
      uint32_t w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = boxes[box].pair(4 * k + i);
#pragma unroll
      for (int j = 0; j < kEights; ++j)
        warp_mma<typename Config::Element>((kGroupK ? of_group : sums)[box] + 4 * j, w,
                                           rows[j] + 2 * k);
      if constexpr (kGroupK > 0) {
        if (16 * (k + 1) % kGroupK > 0) continue;
        const float scales[] = {boxes[box].group_scale(16 * k / kGroupK, 0),
                                boxes[box].group_scale(16 * k / kGroupK, 1)};
#pragma unroll
        for (int i = 0; i < 4 * kEights; ++i) {
          sums[box][i] = fmaf(of_group[box][i], scales[i / 2 % 2], sums[box][i]);
          of_group[box][i] = 0.f;
        }
      }
    }
  }
};

template <class Config>
__device__ __forceinline__ void multiply(const ExpertsParams& p, const Memory& memory,
                                         const Task& task, int consumer, PipelineState& pipeline,
                                         Accumulators& acc) {
  const int rows = uniform(task.rows), steps = uniform(task.end_step - task.first_step);
  __builtin_assume(steps > 0);
  const Mainloop<Config> mainloop{p, memory, pipeline, consumer, steps};
  constexpr int kMostSyncRows = Config::Format::kDequantizes && Config::kLines == 2 ? 16 : 0;
  if constexpr (kMostSyncRows > 0) {
    if (rows <= kMostSyncRows && !p.is_batch_invariant) {
      return Config::Format::template with_fragments<true>(
          mainloop.variant(), [&](auto fragments) MOE_INLINE {
            using Fragments = decltype(fragments);
            if constexpr (Config::kHasFinestGroups && Fragments::kUnscaledGroupK == 32) {
              if (rows <= 2)
                return mainloop.template with_mma_sync<8, typename Fragments::template OnN<4>>(acc);
              if (rows <= 4)
                return mainloop.template with_mma_sync<8, typename Fragments::template OnN<2>>(acc);
            }
            with_mma_n<8, 8, kMostSyncRows>(rows, [&](auto n) MOE_INLINE {
              mainloop.template with_mma_sync<decltype(n)::value, decltype(fragments)>(acc);
            });
          });
    }
  }
  // A few rows are worth a smaller MMA where other work must wait for it: FP8's scaling of the
  // accumulators, or the dequantising of four bits in a batch-invariant call.
  if constexpr (Config::kQuantizesInput ||
                (Config::kTile.weight_bits == 4 && !Config::kHasVariants)) {
    if (rows <= 8) return mainloop.template with_wgmma<8>(acc);
  }
  constexpr int kLeastRows = Config::kHasVariants ? kLeastGroupedWgmmaRows : kMmaNStep;
  with_mma_n<kMmaNStep, kLeastRows, kMostBatchRows>(
      rows, [&](auto n) MOE_INLINE { mainloop.template with_wgmma<decltype(n)::value>(acc); });
}

}  // namespace paddle_moe::sm90::decode
