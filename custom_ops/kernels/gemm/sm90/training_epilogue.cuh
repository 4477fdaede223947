// The two epilogues that move the pre-activation z. The forward writes it beside the activation.
// The backward reads it, and writes its gradient and the weighted activation.
//
// That is three times the output that one stage could hold. So after a tile's K steps, more stages
// pass through the pipeline. Each has four pieces of 32 rows by 64 columns, and each piece has
// three planes: gate, up and activation. In the backward the producer fills the first two.
#pragma once

#include "kernels/gemm/backward.h"
#include "kernels/gemm/sm90/accumulators.cuh"
#include "kernels/gemm/sm90/producer.cuh"

namespace paddle_moe::sm90 {

// Each array of descriptors has the gate half and the up half.
struct TrainingParams : KernelParams {
  CUtensorMap z_in[2];   // only in the backward
  CUtensorMap z_out[2];  // the pre-activation, or its gradient
  Activation activation;
  const float* row_weights;
  float* dots;
};

template <class Format, class Config, bool kBackward>
struct TrainingEpilogue {
  using Params = TrainingParams;
  using T = typename Format::Element;
  using Stage = typename Config::Stage;
  using Accumulators = float[kConsumerBoxes][Config::kRows / 2];
  static constexpr bool kUsesLastStages = false;
  static constexpr int kOutputThreads = Config::kConsumerThreads;
  static constexpr int kBoxes = Config::kBoxes, kPieceRows = Config::kRowBox;
  static_assert(kBoxes * kLine == kDotColumns && kPieceRows == 32);

  enum Plane { kGate, kUp, kActivated };
  using Piece = Line[3][kPieceRows];
  struct Pieces {
    Piece pieces[kBoxes];
    float warp_dots[kOutputThreads / 32][kPieceRows];
    float row_weights[kPieceRows];
  };
  static_assert(sizeof(Pieces) <= sizeof(Stage));

  static Status describe(Params* p, const GemmParams& gemm) {
    p->activation = gemm.activation;
    return first_failure({GroupedProducer<Format, Config>::describe(p, gemm, kUsesLastStages),
                          describe_halves(p->z_out, gemm.pre_activation, *p)});
  }

  static Status describe(Params* p, const IntermediateGradParams& grad) {
    p->activation = grad.through.activation;
    p->row_weights = grad.through.row_weights;
    p->dots = grad.through.dots;
    return first_failure({GroupedProducer<Format, Config>::describe(p, grad.gemm, kUsesLastStages),
                          describe_halves(p->z_in, grad.through.z.data, *p),
                          describe_halves(p->z_out, grad.through.dz, *p)});
  }

  const Params& p;

  __device__ explicit TrainingEpilogue(const Params& params) : p(params) {}

  __device__ bool gathers() const { return p.row_weights; }
  __device__ int steps(const Tile& tile) const {
    return (tile.rows + (kPieceRows << has_two_bands()) - 1) / kPieceRows >> has_two_bands();
  }

  __device__ __forceinline__ void load(const Tile& tile, int step, Stage& stage,
                                       Barrier& full) const {
    if constexpr (!kBackward) return full.arrive();
    const bool gated = is_gated(p.activation);
    const int size = min(tile.rows - step * kPieceRows, +kPieceRows);
    full.arrive_and_expect_tx(kBoxes * kPieceRows * kLineBytes << gated);
#pragma unroll
    for (int plane = kGate; plane <= kUp; ++plane) {
#pragma unroll
      for (int piece = 0; piece < kBoxes; ++piece) {
        if (plane == kUp && !gated) break;
        load_rows(p.z_in[plane], pieces_in(stage).pieces[piece][plane],
                  (tile.n_tile * kBoxes + piece) * kLine, tile.first_row + step * kPieceRows, size,
                  full, kEvictFirst);
      }
    }
  }

  __device__ __forceinline__ void gather(const Tile& tile, int step, Stage& stage,
                                         int thread) const {
    const int row = step * kPieceRows + thread;
    if (!kBackward || !p.row_weights || thread >= kPieceRows || row >= tile.rows) return;
    copy_float(pieces_in(stage).row_weights[thread], p.row_weights + tile.first_row + row);
  }

  __device__ __forceinline__ void finish(const Tile& tile, Pipeline<Config>& pipeline,
                                         typename Config::Cursor& cursor, int consumer,
                                         Accumulators& acc) const {
    if (!kBackward && p.gemm.bias.data)
      add_bias<T>(p.gemm, tile.expert, tile.n_tile * kBoxes + consumer * kConsumerBoxes, acc);
    const int rows = uniform(tile.rows);
#pragma unroll 1
    for (int band = 0; band * kPieceRows < rows; ++band) {
      bring_to_front(acc, band);
      Pieces& pieces = pieces_in(pipeline.await_full(cursor));
      with_activation<FastMath>(p.activation, [&](auto function) {
        if constexpr (kBackward) {
          differentiate_band(function, acc, consumer, pieces);
        } else {
          activate_band(function, acc, consumer, band, pieces);
        }
      });
      if (has_two_bands() && band % 2 == 0 && (band + 1) * kPieceRows < rows) continue;
      pipeline.hand_to_storer(cursor.index());
      ++cursor.count;
    }
  }

  __device__ __forceinline__ void store(const Tile& tile, Storer<Config>& storer) const {
    for (int step = 0; step < steps(tile); ++step, ++storer.cursor.count) {
      store_pieces(tile, step, pieces_in(storer.await(storer.cursor.index())));
      storer.pipeline.release_for(storer.cursor.index(), kOutputThreads / 32);
    }
    announce_rows(p.gemm, tile);
  }

 private:
  static Status describe_halves(CUtensorMap (&maps)[2], const void* z, const Params& p) {
    const uint64_t n = p.gemm.shape_n, halves = is_gated(p.activation) ? 2 : 1;
    const auto describe = [&](uint64_t half) {
      const char* data = static_cast<const char*>(z) + half * n * kElementBytes;
      return row_map(&maps[half], data, p.gemm.segments.rows, n, halves * n, kPieceRows);
    };
    return first_failure({describe(0), halves == 2 ? describe(1) : Status{}});
  }

  __device__ static Pieces& pieces_in(Stage& stage) { return reinterpret_cast<Pieces&>(stage); }

  // In a gated forward a consumer's two boxes make one piece, so a stage takes twice the rows.
  __device__ bool has_two_bands() const { return !kBackward && is_gated(p.activation); }

  // A band is kPieceRows rows of the tile. The code below works on the first band's accumulators.
  // Moving each later band there keeps that code a sixth as long.
  __device__ __forceinline__ static void bring_to_front(Accumulators& acc, int band) {
#pragma unroll
    for (int from = 1; from < Config::kRows / kPieceRows; ++from) {
      if (from != band) continue;
      for (auto& of_box : acc) {
        for (int i = 0; i < kPieceRows / 2; ++i) {
          of_box[i] = of_box[from * kPieceRows / 2 + i];
          // Without this the branches would become selects, five times as many.
          cute::warpgroup_fence_operand(of_box[i]);
        }
      }
    }
  }

  template <class Function>
  __device__ __forceinline__ static void activate_band(Function function, const Accumulators& acc,
                                                       int consumer, int band, Pieces& out) {
    constexpr bool kGated = Function::kGated;
#pragma unroll
    for (int row = 0; row < kPieceRows; row += 16) {
#pragma unroll
      for (int box = 0; box < (kGated ? 1 : kConsumerBoxes); ++box) {
        Piece& planes = out.pieces[consumer * kConsumerBoxes + (kGated ? band % 2 : box)];
        const float *gate = acc[box] + row / 2, *up = acc[1] + row / 2;
        store_16_rows<T>(planes[kGate] + row, [&](int i) { return gate[i]; });
        if (kGated) store_16_rows<T>(planes[kUp] + row, [&](int i) { return up[i]; });
        store_16_rows<T>(planes[kActivated] + row,
                         [&](int i) { return function.value(gate[i], up[i]); });
      }
    }
  }

  // This does eight rows of one piece, of which a thread has two. `g` holds both rows of one column
  // and then both of another. `dots` gains each row's ⟨g, activation⟩.
  template <class Function>
  __device__ __forceinline__ static void differentiate_rows(Function function, const float* g,
                                                            float2 weights, float2& dots,
                                                            Piece& planes, int row,
                                                            unsigned thread) {
    const auto at = [&](Plane plane) -> cute::uint128_t& {
      return lane_chunk(planes[plane] + row, thread);
    };
    uint32_t gates[2], ups[2] = {}, activated[2];
    cute::SM75_U16x4_LDSM_T::copy(at(kGate), gates[0], gates[1]);
    if (Function::kGated) cute::SM75_U16x4_LDSM_T::copy(at(kUp), ups[0], ups[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 gate = unpack<T>(gates[i]), up = unpack<T>(ups[i]);
      const Slopes first = function.slopes(gate.x, up.x), second = function.slopes(gate.y, up.y);
      const float2 weighted{weights.x * g[2 * i], weights.y * g[2 * i + 1]};
      dots = {fmaf(g[2 * i], first.value, dots.x), fmaf(g[2 * i + 1], second.value, dots.y)};
      gates[i] = pack<T>(weighted.x * first.by_x, weighted.y * second.by_x);
      ups[i] = pack<T>(weighted.x * first.by_up, weighted.y * second.by_up);
      activated[i] = pack<T>(weights.x * first.value, weights.y * second.value);
    }
    cute::SM90_U16x4_STSM_T::copy(gates[0], gates[1], at(kGate));
    if (Function::kGated) cute::SM90_U16x4_STSM_T::copy(ups[0], ups[1], at(kUp));
    cute::SM90_U16x4_STSM_T::copy(activated[0], activated[1], at(kActivated));
  }

  // With one shuffle, this sums `low` in the lanes whose `bit` is clear, and `high` in the others.
  __device__ __forceinline__ static float fold(float low, float high, int lane, int bit) {
    const bool upper = lane & bit;
    return (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
  }

  template <class Function>
  __device__ __forceinline__ void differentiate_band(Function function, const Accumulators& acc,
                                                     int consumer, Pieces& pieces) const {
    const unsigned thread = read_thread_index(), lane = thread % 32;
    float row_dots[2];  // Each two are folded at once, which saves registers.
#pragma unroll
    for (int row = 0; row < kPieceRows; row += 8) {
      const float2 weights =
          p.row_weights ? reinterpret_cast<const float2&>(pieces.row_weights[row + lane % 4 * 2])
                        : float2{1.f, 1.f};
      float2 dots = {};
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        differentiate_rows(function, acc[box] + row / 2, weights, dots,
                           pieces.pieces[consumer * kConsumerBoxes + box], row, thread);
      }
      __syncwarp();  // Without this, CUDA 12.6 begins the next rows early, and spills.
      const float dot = fold(dots.x, dots.y, lane, 4);
      row_dots[row / 16] = row % 16 == 0 ? dot : fold(row_dots[row / 16], dot, lane, 8);
    }
    const float dot = fold(row_dots[0], row_dots[1], lane, 16);
    pieces.warp_dots[thread / 32][lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2] = dot;
  }

  __device__ __forceinline__ void store_pieces(const Tile& tile, int step, Pieces& pieces) const {
    const int lane = threadIdx.x % 32, row = step * kPieceRows + lane;
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (int piece = 0; piece < kBoxes; ++piece) {
        const WeightBox box = weight_box(has_two_bands(), tile.n_tile * kBoxes + piece);
        const int first = ((step << has_two_bands()) + box.half) * kPieceRows;
        const int size = min(tile.rows - first, +kPieceRows);
        if (size <= 0 || box.first_n >= p.gemm.shape_n) continue;
        const auto put = [&](const CUtensorMap& map, Plane plane) {
          store_rows(map, pieces.pieces[piece][plane], box.first_n, tile.first_row + first, size);
        };
        put(p.z_out[0], kGate);
        if (is_gated(p.activation)) put(p.z_out[1], kUp);
        put(p.out, kActivated);
      }
      cute::tma_store_arrive();
    }
    if (kBackward && p.dots && row < tile.rows) {
      float dot = 0.f;
      for (const auto& dots : pieces.warp_dots) dot += dots[lane];
      p.dots[int64_t{tile.n_tile} * p.gemm.segments.rows + tile.first_row + row] = dot;
    }
    cute::tma_store_wait<0>();
    __syncwarp();
  }
};

template <class Format, class Config>
using PreActivationEpilogue = TrainingEpilogue<Format, Config, false>;

template <class Format, class Config>
using ActivationGradEpilogue = TrainingEpilogue<Format, Config, true>;

}  // namespace paddle_moe::sm90
