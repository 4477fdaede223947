// A weight's gradient on a GPU: the order of the experts, and split-K for one small matrix.
#include <algorithm>

#include "kernels/common/backend.h"
#include "kernels/common/warp.cuh"
#include "kernels/gemm/backends.h"

#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

constexpr int kWarps = 8;

// A tile's time grows with its expert's rows, so the longest go first and the short fill the tail.
// A warp ranks one expert.
__global__ void order_kernel(const OrderParams p) {
  const Segments& segments = p.segments;
  const int expert = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  await_earlier_kernels();
  if (expert >= segments.experts) return;
  const int start = segments.start(expert), count = segments.count(expert);
  int before = 0;
  for (int e = lane; e < segments.experts; e += 32)
    before += segments.count(e) > count || (segments.count(e) == count && e < expert);
  before = warp_sum(before);
  if (lane == 0) p.order[before] = {expert, start, count};
  if (lane == 0 && expert == 0) *p.tile_counter = 0;
}

// One small matrix would leave most SMs idle, so its rows are cut into runs, whose results are
// then summed. Returns the rows of a run.
int split_rows(const WeightGradParams& p, const Gpu& gpu) {
  constexpr int kLeastRows = 256, kStep = 64;
  const int64_t tiles = int64_t{ceil_div(p.sorted_width, 256)} * ceil_div(p.gathered_width, 192);
  const int rows = std::max(1, p.segments.rows);
  const int splits = std::min<int64_t>(gpu.sm_count / tiles, rows / kLeastRows);
  return splits < 2 ? rows : kStep * ceil_div(rows, kStep * splits);
}

Status multiply(const WeightGradParams& p, const Gpu& gpu) {
  const bool is_tuned = suits_tuned(p);
  const Backend backend = pick_backend(gpu, {is_tuned, is_tuned, mixed::can_run(p)});
  if constexpr (kBuiltForHopper) {
    if (backend == Backend::kSm90) return sm90::run_weight_grad(p, gpu);
  }
  if constexpr (kBuiltForSm80) {
    if (backend == Backend::kSm80) return sm80::run_weight_grad(p, gpu);
  }
  return backend == Backend::kMixed ? mixed::run_weight_grad(p, gpu)
                                    : portable::run_weight_grad(p, gpu);
}

Status multiply_dense(const WeightGradParams& whole, const Gpu& gpu) {
  WeightGradParams p = whole;
  p.split_rows = split_rows(p, gpu);
  if (!p.scratch) return multiply(p, gpu);
  p.segments.experts = ceil_div(p.segments.rows, p.split_rows);
  p.out.data = p.scratch, p.adds = false;
  if (const Status status = multiply(p, gpu); !status.ok()) return status;
  CombineParams sum{{p.scratch, p.out.dtype}, {{}, 1, p.segments.experts}};
  sum.out = whole.out;
  sum.extra = whole.adds ? whole.out.data : nullptr;
  sum.width = p.matrix_size();
  return run(sum, gpu);
}

}  // namespace

Status run(const OrderParams& params, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(params.segments.experts, kWarps)), 32 * kWarps};
  return launch("ordering the experts", order_kernel, grid, gpu, params);
}

size_t scratch_bytes(const WeightGradParams& p, const Gpu& gpu) {
  if (p.order) return 0;
  const int splits = ceil_div(p.segments.rows, split_rows(p, gpu));
  const bool combine_adds = p.adds && p.sorted.dtype != p.gathered.dtype;  // gemm/mixed cannot.
  return splits < 2 && !combine_adds ? 0 : splits * p.matrix_size() * size_of(p.out.dtype);
}

Status run(const WeightGradParams& params, const Gpu& gpu) {
  return params.order ? multiply(params, gpu) : multiply_dense(params, gpu);
}

}  // namespace paddle_moe
