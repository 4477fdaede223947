// A thread sums chunks of one token's columns, with several loads in flight.
#include "kernels/common/activation.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/rows/combine.h"
#include "kernels/rows/pair_grad.h"
#include "kernels/rows/streaming.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;

// With few choices, rows come in bursts and are read as ordinary data, which measured faster. A
// thread of a token's first block fetches one row.
__device__ __forceinline__ void prefetch_burst(const CombineParams& p, const Bursts& bursts,
                                               int64_t token, int chunks, int stride) {
  const int64_t first = bursts.fetched_by(token, p.map.tokens);
  if (first < 0 || threadIdx.x >= bursts.each * p.map.choices) return;
  const int64_t row = p.map.row(first + threadIdx.x % bursts.each, threadIdx.x / bursts.each);
  if (row >= 0)
    prefetch_bytes(static_cast<const uint4*>(p.rows.data) + row * stride, chunks * sizeof(uint4));
}

// The lanes that have read a line of each of a token's rows share those rows out.
__device__ __forceinline__ void discard_lines(const CombineParams& p, int64_t token, int chunk,
                                              int stride) {
  constexpr int kLineChunks = kCacheLineBytes / sizeof(uint4);
  const uint4* line = static_cast<const uint4*>(p.rows.data) + (chunk & -kLineChunks);
  for (int choice = chunk % kLineChunks; choice < p.map.choices; choice += kLineChunks) {
    const int64_t row = p.map.row(token, choice);
    if (row >= 0) discard_line(line + row * stride);
  }
}

// kRows rows are read at a time, kChunks chunks of each. The grid is (tokens × slabs), where
// a slab is the range of columns that one block sums.
template <class In, class Out, int kSize, int kRows, int kChunks>
__global__ __launch_bounds__(kThreads) void combine_kernel(const CombineParams p, const int slabs,
                                                           const Bursts bursts) {
  using Values = Chunk<In, kSize>[kChunks];
  const int chunks = p.width / kSize, stride = p.row_stride() / kSize, lane = threadIdx.x % 32;
  const int64_t token = blockIdx.x / slabs;
  const int first_chunk = blockIdx.x % slabs * kChunks * blockDim.x + threadIdx.x;
  if (!p.starts_early || blockIdx.x == gridDim.x - 1) await_earlier_kernels();
  if (kRows == kFewChoices && bursts.tokens && first_chunk == threadIdx.x)
    prefetch_burst(p, bursts, token, chunks, stride);

  float acc[kChunks][kSize] = {};
  const auto read = [&](const void* rows, int64_t row_start, Values& values) {
    for (int j = 0, chunk = first_chunk; j < kChunks; ++j, chunk += blockDim.x) {
      if (chunk < chunks)
        values[j] = Chunk<In, kSize>::template read<(kRows > kFewChoices)>(rows, row_start + chunk);
    }
  };
  const auto add = [&](float weight, const Values& values) {
    for (int j = 0; j < kChunks; ++j) {
      for (int i = 0; i < kSize; ++i) acc[j][i] = fmaf(weight, values[j][i], acc[j][i]);
    }
  };

  float kept_weight = 0.f;
  bool faulty = false;
  // Each lane looks up one pair, and the warp then visits those that have a row.
  for (int first = 0; first < p.map.choices; first += 32) {
    const int choice = first + lane;
    const int my_row = choice < p.map.choices ? p.map.row(token, choice) : kNoRow;
    faulty |= __any_sync(kWholeWarp, my_row == kBadRow);
    for (unsigned left = __ballot_sync(kWholeWarp, my_row >= 0); left != 0;) {
      Values values[kRows];
      unsigned unread = left;
#pragma unroll
      for (int k = 0; k < kRows; ++k, unread &= unread - 1) {
        const int row = __shfl_sync(kWholeWarp, my_row, __ffs(unread) - 1);
        if (unread != 0) read(p.rows.data, int64_t{row} * stride, values[k]);
      }
      // The weight is loaded after the rows, so that the two waits overlap.
      const float my_weight =
          my_row >= 0 && p.weights.data ? load(p.weights, token * p.map.choices + choice) : 1.f;
#pragma unroll
      for (int k = 0; k < kRows; ++k, left &= left - 1) {
        const float weight = __shfl_sync(kWholeWarp, my_weight, __ffs(left) - 1);
        if (left != 0) add(weight, values[k]), kept_weight += weight;
      }
    }
  }
  if (faulty || (p.normalize && kept_weight > 0.f)) {
    const float factor = faulty ? NAN : 1.f / kept_weight;
    for (auto& chunk : acc) {
      for (float& sum : chunk) sum *= factor;
    }
  }
  if (p.extra) {
    Values values;
    read(p.extra, token * chunks, values);
    add(p.extra_logits ? ExactMath::sigmoid(p.extra_logits[token]) : 1.f, values);
  }
  for (int j = 0, chunk = first_chunk; j < kChunks; ++j, chunk += blockDim.x) {
    const auto result = Chunk<Out, kSize>::of([&](int i) { return acc[j][i]; });
    if (chunk < chunks) result.write(p.out.data, token * chunks + chunk);
  }
  if (!Chunk<In, kSize>::kWide || !p.discards_rows) return;
  __syncwarp();
  for (int j = 0, chunk = first_chunk; j < kChunks && chunk < chunks; ++j, chunk += blockDim.x)
    discard_lines(p, token, chunk, stride);
}

template <class In, class Out, int kSize, int kRows, int kChunks>
Status launch_combine(const CombineParams& params, const Gpu& gpu) {
  const int threads_needed = ceil_div(params.width / kSize, kChunks);
  const int slabs = ceil_div(threads_needed, kThreads);
  const int64_t blocks = int64_t{params.map.tokens} * slabs;
  if (blocks > INT32_MAX) return {"combine: the output is too large for one launch"};
  const Grid grid{dim3(blocks), 32 * ceil_div(threads_needed, 32 * slabs)};
  const int64_t token_bytes = int64_t{params.map.choices} * params.width * sizeof(In);
  const Bursts bursts =
      kRows == kFewChoices && token_bytes ? Bursts::of(token_bytes, 4, 4 << 20, 4 << 20) : Bursts{};
  return launch("combine", combine_kernel<In, Out, kSize, kRows, kChunks>, grid, gpu, params, slabs,
                bursts);
}

template <class In, class Out>
Status choose_loads(const CombineParams& p, const Gpu& gpu) {
  constexpr int kSize = 16 / sizeof(In);
  if (!rows_aligned(p.rows.data, p.row_stride() * sizeof(In)) ||
      !rows_aligned(p.extra, p.width * sizeof(In)) || !rows_aligned(p.out.data, 0)) {
    return launch_combine<In, Out, 1, 4, 2>(p, gpu);
  }
  return p.map.choices <= kFewChoices ? launch_combine<In, Out, kSize, kFewChoices, 2>(p, gpu)
                                      : launch_combine<In, Out, kSize, 4, 1>(p, gpu);
}

constexpr int kGradThreads = 256;

// A thread takes a pair. With a bias, a warp does.
template <int kLanes>
__global__ void pair_grad_kernel(const PairGradParams p) {
  const int64_t pair = (int64_t{blockIdx.x} * kGradThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  await_earlier_kernels();
  if (pair >= p.pairs) return;
  const int row = p.row(pair);
  float sum = 0.f;
  for (int64_t part = lane; row >= 0 && part < p.parts; part += kLanes)
    sum += p.dots[part * p.rows + row];
  if (kLanes > 1 && row >= 0) {
    const int64_t token = pair / p.top_k, expert = p.expert_ids[pair];
#pragma unroll 4
    for (int i = lane; i < p.width; i += kLanes)
      sum += load(p.dy, token * p.width + i) * load(p.b_out, expert * p.width + i);
    sum = warp_sum(sum);
  }
  if (lane == 0) store(p.out, pair, sum);
}

}  // namespace

Status run(const CombineParams& params, const Gpu& gpu) {
  return with_row_type(params.out.dtype, [&](auto type) {
    using Out = decltype(type);
    if constexpr (sizeof(Out) == 2) {
      if (params.rows.dtype == DType::kFloat32) return choose_loads<float, Out>(params, gpu);
    } else if constexpr (sizeof(Out) == 4) {
      return with_type(params.rows.dtype,
                       [&](auto in) { return choose_loads<decltype(in), Out>(params, gpu); });
    }
    return choose_loads<Out, Out>(params, gpu);
  });
}

Status run(const PairGradParams& p, const Gpu& gpu) {
  const bool bias = p.b_out.data;
  const Grid grid{dim3(ceil_div(p.pairs, bias ? kGradThreads / 32 : kGradThreads)), kGradThreads};
  return launch("routing weights' gradient", bias ? pair_grad_kernel<32> : pair_grad_kernel<1>,
                grid, gpu, p);
}

}  // namespace paddle_moe
