// The row copy's kernel. A block reads a slab (a range of columns) of one token once, and writes it
// to each of its rows.
#pragma once

#include <algorithm>

#include "kernels/common/warp.cuh"
#include "kernels/routing/route.h"
#include "kernels/rows/spread.h"
#include "kernels/rows/streaming.cuh"

namespace paddle_moe::spread {

constexpr int kThreads = 128;
constexpr int kMostThreads = 2 * kThreads;  // only without weights
constexpr int kChunks = 2;                  // that a thread has in flight

// The kernel learns its rows from a Source, such as MappedRows. A Source adds spare_blocks() blocks
// to the grid, which call finish() with a function that zeroes a row. They come first in the grid
// if kLeadingBlocks is not 0, and otherwise last.
//
// A Source may also move a token's trailer (see message.h). Its first word for each thread is read
// together with x, so that the block waits for memory only once.
struct PlainRows {
  static constexpr bool kReadsEarly = true;  // See SpreadParams::x.
  static constexpr int kMostTurns =
      1;  // See Shape::turns. More need a Source with no spare blocks.

  __device__ void prefetch_trailers(int64_t, int) const {}
  __device__ uint32_t read_trailer(int64_t) const { return 0; }
  __device__ void write_trailer(int64_t, const int*, uint32_t) const {}
};

struct MappedRows : PlainRows {
  static constexpr int kCheckedRows = 32;  // by a spare block: one for each lane
  static constexpr int kLeadingBlocks = 0;

  int spare_blocks(const SpreadParams& p) const {
    return p.row_pairs ? ceil_div(p.row_count(), kCheckedRows) : 0;
  }

  // Waits for earlier kernels, then fills rows [K] in shared memory.
  __device__ void find(const SpreadParams& p, int token, int* rows) const {
    await_earlier_kernels();
    for (int k = threadIdx.x; k < p.map.choices; k += blockDim.x) rows[k] = p.map.row(token, k);
  }

  template <class Zero>
  __device__ void finish(const SpreadParams& p, int block, Zero&& zero) const {
    const int64_t first = int64_t{block} * kCheckedRows, candidate = first + threadIdx.x % 32;
    unsigned spare = __ballot_sync(kWholeWarp, candidate < p.row_count() && p.is_spare(candidate));
    for (; spare != 0; spare &= spare - 1) zero(first + __ffs(spare) - 1);
  }
};

struct Shape {
  int chunks;                // of a row
  int x_stride, row_stride;  // in chunks
  int slabs;                 // blocks that share a row
  int turns;                 // narrow rows that one block copies, since blocks start too slowly
  Bursts bursts;
};

template <class Source>
__device__ __forceinline__ void prefetch_burst(const SpreadParams& p, const Shape& shape,
                                               const Source& source, int token) {
  const int64_t first = shape.bursts.fetched_by(token, p.map.tokens);
  if (first < 0) return;
  prefetch_bytes(static_cast<const uint4*>(p.x.data) + first * shape.x_stride,
                 shape.bursts.each * shape.x_stride * sizeof(uint4));
  source.prefetch_trailers(first, shape.bursts.each);
}

// Divides a token's weights by the sum of the kept ones if that is positive, and returns the sum.
__device__ __forceinline__ float normalize_weights(const int* rows, int choices, float* weights) {
  float total = 0.f;
  for (int k = 0; k < choices; ++k) total += rows[k] >= 0 ? weights[k] : 0.f;
  __syncthreads();
  for (int k = threadIdx.x; total > 0.f && k < choices; k += blockDim.x) weights[k] /= total;
  __syncthreads();
  return total;
}

template <class T, int kSize, bool kWeighted, class Source>
__device__ __forceinline__ void run_block(const SpreadParams& p, const Shape& shape,
                                          const Source& source, unsigned index) {
  using Vector = Chunk<T, kSize>;
  __shared__ int rows[kMaxChoices];
  __shared__ float weights[kMaxChoices], warp_dots[kWeighted ? kMaxChoices : 1][kThreads / 32];
  const int threads = blockDim.x, choices = p.map.choices, chunks = shape.chunks;
  const unsigned block = index - Source::kLeadingBlocks;
  const int64_t token = block / shape.slabs;
  if (index < Source::kLeadingBlocks || token >= p.map.tokens) {
    await_earlier_kernels();
    const int spare = Source::kLeadingBlocks ? index : block - p.map.tokens * shape.slabs;
    return source.finish(p, spare, [&](int64_t row) {
      for (int chunk = threadIdx.x; chunk < chunks; chunk += threads)
        Vector{}.write(p.rows, row * shape.row_stride + chunk);
    });
  }

  const auto read = [&](const void* matrix, int64_t row_start, int first,
                        Vector(&values)[kChunks]) {
    for (int j = 0, chunk = first + threadIdx.x; j < kChunks; ++j, chunk += threads) {
      values[j] = chunk < chunks ? Vector::read(matrix, row_start + chunk) : Vector{};
    }
  };
  const int start = block % shape.slabs * kChunks * threads;
  Vector x[kChunks];
  if (!Source::kReadsEarly) await_earlier_kernels();
  read(p.x.data, token * shape.x_stride, start, x);
  const uint32_t trailer_word = start == 0 ? source.read_trailer(token) : 0;
  if (shape.bursts.tokens && start + threadIdx.x == 0) prefetch_burst(p, shape, source, token);
  source.find(p, token, rows);
  for (int k = threadIdx.x; kWeighted && k < choices; k += threads) {
    weights[k] = load(p.weights, token * choices + k);
    for (float& dot : warp_dots[k]) dot = 0.f;
  }
  __syncthreads();
  const float total = kWeighted && p.normalize ? normalize_weights(rows, choices, weights) : 0.f;

  for (int first = start; first < chunks; first += shape.slabs * kChunks * threads) {
    if (first > start) read(p.x.data, token * shape.x_stride, first, x);
    for (int k = 0; k < choices; ++k) {
      const int64_t row = rows[k];
      if (row < 0) continue;
      Vector other[kChunks];
      if (kWeighted && p.dot_rows) read(p.dot_rows, row * shape.row_stride, first, other);
      for (int j = 0, chunk = first + threadIdx.x; j < kChunks; ++j, chunk += threads) {
        Vector value = x[j];
        if constexpr (kWeighted) value = Vector::of([&](int i) { return weights[k] * x[j][i]; });
        if (chunk < chunks && (!kWeighted || p.rows))
          value.write(p.rows, row * shape.row_stride + chunk);
      }
      if constexpr (kWeighted) {
        if (!p.dot_rows) continue;
        float dot = 0.f;
        for (int j = 0; j < kChunks; ++j) {
          for (int i = 0; i < kSize; ++i) dot += x[j][i] * other[j][i];
        }
        dot = warp_sum(dot);
        if (threadIdx.x % 32 == 0) warp_dots[k][threadIdx.x / 32] += dot;
      }
    }
  }
  if (start == 0) source.write_trailer(token, rows, trailer_word);

  if (kWeighted && p.dots.data) {
    __syncthreads();
    const auto dot_of = [&](int k) {
      float dot = 0.f;
      for (float part : warp_dots[k]) dot += part;
      return dot;
    };
    float mean = 0.f;
    for (int k = 0; total > 0.f && k < choices; ++k) {
      if (rows[k] >= 0) mean += weights[k] * dot_of(k);
    }
    for (int k = threadIdx.x; k < choices; k += threads) {
      const float dot = dot_of(k);
      store(p.dots, token * choices + k, total > 0.f && rows[k] >= 0 ? (dot - mean) / total : dot);
    }
  }
}

template <class T, int kSize, bool kWeighted, class Source>
__global__ __launch_bounds__(kMostThreads) void spread_kernel(const SpreadParams p,
                                                              const Shape shape,
                                                              const Source source) {
  const unsigned turns = Source::kMostTurns > 1 ? shape.turns : 1, first = blockIdx.x * turns;
  run_block<T, kSize, kWeighted>(p, shape, source, first);
  for (unsigned index = first + 1;
       Source::kMostTurns > 1 && index < first + turns && index < p.map.tokens; ++index) {
    __syncthreads();
    run_block<T, kSize, kWeighted>(p, shape, source, index);
  }
}

// DRAM is fastest when few places are written at a time. So the launch asks for shared memory that
// it does not use, which limits a Hopper SM to writing about 48 whole slabs at once.
inline size_t occupancy_limit_bytes(const SpreadParams& p, int threads, const Gpu& gpu) {
  if (gpu.capability != 90 || threads < kThreads / 2 || p.map.choices < 4) return 0;
  return (std::min(p.map.choices, 8) * 4 << 10) * threads / kThreads;
}

// The sizes measured best on an H100 and an H200.
template <class T, int kSize, bool kWeighted, class Source>
Status launch_spread(const SpreadParams& p, const Source& source, const Gpu& gpu) {
  const auto chunks_of = [&](int64_t elements) {
    return static_cast<int>(elements * size_of(p.x.dtype) / (kSize * sizeof(T)));
  };
  Shape shape{chunks_of(p.width), chunks_of(p.x_stride()), chunks_of(p.row_stride())};
  const bool few = p.map.choices <= kFewChoices, streams = Chunk<T, kSize>::kWide && !kWeighted;
  const int threads_needed = ceil_div(shape.chunks, kChunks);
  const int most_threads = streams && few ? kMostThreads : kThreads;
  // One block sums a row's dot products, so that their order is fixed.
  const int most_slabs = p.dot_rows ? 1 : std::max(1, (1 << 30) / std::max(1, p.map.tokens));
  shape.slabs = std::min(ceil_div(threads_needed, most_threads), most_slabs);
  const int threads = std::min(most_threads, 32 * ceil_div(threads_needed, 32 * shape.slabs));
  if (streams)
    shape.bursts = Bursts::of(16ll * shape.chunks, few ? 1 : 4, 8 << 20, (few ? 2 : 1) << 20);
  shape.turns = std::clamp(kMostThreads / shape.chunks, 1, +Source::kMostTurns);
  const Grid grid{
      dim3(0u + ceil_div(p.map.tokens, shape.turns) * shape.slabs + source.spare_blocks(p)),
      threads, streams ? occupancy_limit_bytes(p, threads, gpu) : 0};
  return launch("row copy", spread_kernel<T, kSize, kWeighted, Source>, grid, gpu, p, shape,
                source);
}

// Only a message has gaps between its rows, and its stride is always aligned.
inline bool is_aligned(const SpreadParams& p) {
  return rows_aligned(p.x.data, int64_t{p.width} * size_of(p.x.dtype)) && rows_aligned(p.rows, 0) &&
         rows_aligned(p.dot_rows, 0);
}

template <class Source>
Status copy_bytes(const SpreadParams& p, const Source& source, const Gpu& gpu) {
  if (is_aligned(p)) return launch_spread<uint32_t, 4, false>(p, source, gpu);
  return size_of(p.x.dtype) == 1 ? launch_spread<uint8_t, 1, false>(p, source, gpu)
                                 : launch_spread<uint16_t, 1, false>(p, source, gpu);
}

}  // namespace paddle_moe::spread
