// What the math groups do with training.cuh's pieces.
#pragma once

#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/training_transfers.cuh"

namespace paddle_moe::sm90 {

// The epilogues work on the sums of a tile's first kRowBox rows. Moving each later box there keeps
// their code a sixth as long.
__device__ __forceinline__ void bring_to_front(Accumulators& acc, int box) {
#pragma unroll
  for (int from = 1; from < kMaxRows / kRowBox; ++from) {
    if (from != box) continue;
    for (MmaAccumulators& product : acc) {
      for (int i = 0; i < kRowBox / 2; ++i) {
        product[i] = product[from * kRowBox / 2 + i];
        cute::warpgroup_fence_operand(product[i]);  // or the branches become five times the selects
      }
    }
  }
}

template <class T, Activation kActivation>
__device__ __forceinline__ void keep_box(const Accumulators& acc, int group, int box,
                                         Stage& stage) {
  constexpr bool kGated = is_gated(kActivation);
#pragma unroll
  for (int row = 0; row < kRowBox; row += 16) {
#pragma unroll
    for (int product = 0; product < (kGated ? 1 : kConsumerBoxes); ++product) {
      auto& planes = stage.pieces[group * kConsumerBoxes + (kGated ? box % 2 : product)];
      const float *gate = acc[product] + row / 2, *up = acc[1] + row / 2;
      write_rows<T>(planes[kGate] + row, [&](int i) { return gate[i]; });
      if (kGated) write_rows<T>(planes[kUp] + row, [&](int i) { return up[i]; });
      write_rows<T>(planes[kActivated] + row,
                    [&](int i) { return activate<kActivation, FastMath>(gate[i], up[i]); });
    }
  }
}

// Eight rows of one piece. A thread has two of the rows: `g` holds both for one feature and then
// both for another, and `dots` gains each row's ⟨g, activation⟩.
template <class T, Activation kActivation>
__device__ __forceinline__ void differentiate_rows(const float* g, float2 weights, float2& dots,
                                                   uint8_t (&planes)[3][kRowBox][kLineBytes],
                                                   int row, unsigned thread) {
  const auto at = [&](Plane plane) -> cute::uint128_t& {
    return lane_chunk(planes[plane] + row, thread);
  };
  uint32_t gates[2], ups[2] = {}, activated[2];
  cute::SM75_U16x4_LDSM_T::copy(at(kGate), gates[0], gates[1]);
  if (is_gated(kActivation)) cute::SM75_U16x4_LDSM_T::copy(at(kUp), ups[0], ups[1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 gate = unpack<T>(gates[i]), up = unpack<T>(ups[i]);
    const Slopes first = differentiate<kActivation, FastMath>(gate.x, up.x);
    const Slopes second = differentiate<kActivation, FastMath>(gate.y, up.y);
    const float2 weighted{weights.x * g[2 * i], weights.y * g[2 * i + 1]};
    dots = {fmaf(g[2 * i], first.value, dots.x), fmaf(g[2 * i + 1], second.value, dots.y)};
    gates[i] = pack<T>(weighted.x * first.by_x, weighted.y * second.by_x);
    ups[i] = pack<T>(weighted.x * first.by_up, weighted.y * second.by_up);
    activated[i] = pack<T>(weights.x * first.value, weights.y * second.value);
  }
  cute::SM90_U16x4_STSM_T::copy(gates[0], gates[1], at(kGate));
  if (is_gated(kActivation)) cute::SM90_U16x4_STSM_T::copy(ups[0], ups[1], at(kUp));
  cute::SM90_U16x4_STSM_T::copy(activated[0], activated[1], at(kActivated));
}

// Sums `low` in the lanes whose `bit` is clear, and `high` in the others, with one shuffle.
__device__ __forceinline__ float fold(float low, float high, int lane, int bit) {
  const bool upper = lane & bit;
  return (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
}

template <class T, Activation kActivation>
__device__ __forceinline__ void differentiate_box(const Accumulators& acc, int group, bool weighted,
                                                  Stage& stage) {
  unsigned thread;  // read anew, or what depends on it is kept in registers through the main loop
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const unsigned lane = thread % 32;
  float row_dots[2];  // folded as soon as there are two, for want of registers
#pragma unroll
  for (int row = 0; row < kRowBox; row += 8) {
    const float2 weights =
        weighted ? reinterpret_cast<const float2&>(stage.row_weights[row + lane % 4 * 2])
                 : float2{1.f, 1.f};
    float2 dots = {};
#pragma unroll
    for (int product = 0; product < kConsumerBoxes; ++product) {
      differentiate_rows<T, kActivation>(acc[product] + row / 2, weights, dots,
                                         stage.pieces[group * kConsumerBoxes + product], row,
                                         thread);
    }
    __syncwarp();  // or CUDA 12.6 begins the next rows early, and spills
    const float dot = fold(dots.x, dots.y, lane, 4);
    row_dots[row / 16] = row % 16 == 0 ? dot : fold(row_dots[row / 16], dot, lane, 8);
  }
  const float dot = fold(row_dots[0], row_dots[1], lane, 16);
  stage.warp_dots[thread / 32][lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2] = dot;
}

template <class T, bool kBackward>
__device__ __forceinline__ void finish_in_pieces(const TrainingParams& p, Shared& shared,
                                                 const Tile& tile, int group, StageCursor& cursor,
                                                 Accumulators& acc) {
  const bool paired = PieceSteps<kBackward>{p}.paired();
  if (!kBackward && p.gemm.bias.data)
    add_bias<T>(p.gemm, tile.expert, tile.n_tile * kWeightBoxes + group * kConsumerBoxes, acc);
  const int rows = __shfl_sync(kWholeWarp, tile.rows, 0);  // so that uniform registers can count
#pragma unroll 1
  for (int box = 0; box * kRowBox < rows; ++box) {
    bring_to_front(acc, box);
    wait(shared.full[cursor.index()], cursor.parity());
    with_activation(p.activation, [&](auto activation) {
      Stage& stage = shared.stages[cursor.index()];
      if constexpr (kBackward) {
        differentiate_box<T, decltype(activation)::value>(acc, group, p.row_weights != nullptr,
                                                          stage);
      } else {
        keep_box<T, decltype(activation)::value>(acc, group, box, stage);
      }
    });
    if (paired && box % 2 == 0 && (box + 1) * kRowBox < rows) continue;
    hand_to_storer(shared, cursor.index());
    ++cursor.count;
  }
}

}  // namespace paddle_moe::sm90
