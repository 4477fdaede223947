// A block reads one token's row once, and writes it to each of that token's rows. Blocks past
// the last token look for spare rows.
#include <algorithm>

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing/route.h"
#include "kernels/rows/spread.h"

namespace paddle_moe {
namespace {

constexpr int kMostThreads = 256;
constexpr int kPacks = 2;         // that a thread has in flight
constexpr int kCheckedRows = 32;  // one for each lane

template <class Vector>
__device__ void zero_spare_rows(const SpreadParams& p, int64_t first, Vector* out, int packs) {
  await_earlier_kernels();
  const int64_t candidate = first + threadIdx.x % kCheckedRows;
  unsigned spare = __ballot_sync(kWholeWarp, candidate < p.map.rows && p.is_spare(candidate));
  for (; spare != 0; spare &= spare - 1) {
    Vector* row = out + (first + __ffs(spare) - 1) * packs;
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) row[pack] = Vector{};
  }
}

template <class T, int kPack, bool kWeighted>
__global__ __launch_bounds__(kMostThreads) void spread_kernel(const SpreadParams p,
                                                              const int packs) {
  using Vector = Pack<T, kPack>;
  __shared__ int rows[kMaxChoices];
  __shared__ float weights[kMaxChoices], warp_dots[kMaxChoices][kMostThreads / 32];
  const int64_t token = blockIdx.x;
  const int threads = blockDim.x, choices = p.map.choices;
  auto* out = static_cast<Vector*>(p.rows);
  if (token >= p.map.tokens)
    return zero_spare_rows(p, (token - p.map.tokens) * kCheckedRows, out, packs);

  const auto read = [&](const void* source, int64_t row, int first, Vector(&values)[kPacks]) {
    for (int j = 0, pack = first + threadIdx.x; j < kPacks; ++j, pack += threads) {
      values[j] = pack < packs ? load_once(static_cast<const Vector*>(source) + row * packs + pack)
                               : Vector{};
    }
  };
  Vector x[kPacks];
  read(p.x.data, token, 0, x);  // while the plan is still being made
  await_earlier_kernels();

  for (int k = threadIdx.x; k < choices; k += threads) {
    rows[k] = p.map.row(token, k);
    if constexpr (kWeighted) {
      weights[k] = load(p.weights, token * choices + k);
      for (float& dot : warp_dots[k]) dot = 0.f;
    }
  }
  __syncthreads();

  for (int first = 0; first < packs; first += kPacks * threads) {
    if (first > 0) read(p.x.data, token, first, x);
    for (int k = 0; k < choices; ++k) {
      const int64_t row = rows[k];
      if (row < 0) continue;
      Vector other[kPacks];
      if (kWeighted && p.dot_rows) read(p.dot_rows, row, first, other);
      for (int j = 0, pack = first + threadIdx.x; j < kPacks; ++j, pack += threads) {
        Vector value = x[j];
        if constexpr (kWeighted) {
          for (T& each : value.values) each = T(weights[k] * float(each));
        }
        if (pack < packs) store_once(out + row * packs + pack, value);
      }
      if constexpr (kWeighted) {
        if (!p.dot_rows) continue;
        float dot = 0.f;
        for (int j = 0; j < kPacks; ++j) {
          for (int i = 0; i < kPack; ++i) dot += float(x[j].values[i]) * float(other[j].values[i]);
        }
        dot = warp_sum(dot);
        if (threadIdx.x % 32 == 0) warp_dots[k][threadIdx.x / 32] += dot;
      }
    }
  }

  if (kWeighted && p.dots.data) {
    __syncthreads();
    for (int k = threadIdx.x; k < choices; k += threads) {
      float dot = 0.f;
      for (float part : warp_dots[k]) dot += part;
      store(p.dots, token * choices + k, dot);
    }
  }
}

__global__ void invert_kernel(const InvertParams p) {
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (pair < p.map.tokens * p.map.choices) p.record(pair);
}

template <class T, int kPack, bool kWeighted>
Status launch_spread(const SpreadParams& p, const Gpu& gpu) {
  const int packs = int64_t{p.width} * size_of(p.x.dtype) / (kPack * sizeof(T));
  const int threads = std::min(kMostThreads, 32 * ceil_div(packs, 32 * kPacks));
  const unsigned blocks =
      0u + p.map.tokens + (p.row_pairs ? ceil_div(p.map.rows, kCheckedRows) : 0);
  return launch("row copy", spread_kernel<T, kPack, kWeighted>, {dim3(blocks), threads}, gpu, p,
                packs);
}

}  // namespace

Status run(const SpreadParams& p, const Gpu& gpu) {
  const bool aligned = rows_aligned(p.x.data, int64_t{p.width} * size_of(p.x.dtype)) &&
                       rows_aligned(p.rows, 0) && rows_aligned(p.dot_rows, 0);
  if (!p.weights.data) {
    if (aligned) return launch_spread<uint32_t, 4, false>(p, gpu);
    return size_of(p.x.dtype) == 1 ? launch_spread<uint8_t, 1, false>(p, gpu)
                                   : launch_spread<uint16_t, 1, false>(p, gpu);
  }
  return with_row_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    return aligned ? launch_spread<T, 16 / sizeof(T), true>(p, gpu)
                   : launch_spread<T, 1, true>(p, gpu);
  });
}

Status run(const InvertParams& params, const Gpu& gpu) {
  const int blocks = std::max(1, ceil_div(params.map.tokens * params.map.choices, kMostThreads));
  return launch("row copy", invert_kernel, {dim3(blocks), kMostThreads}, gpu, params);
}

}  // namespace paddle_moe
