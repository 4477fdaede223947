// A thread sums packs of columns of one token, with several loads in flight.
#include "kernels/common/activation.h"
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;

// kRows rows are read at a time, kPacks packs of each.
template <class In, class Out, int kPack, int kRows, int kPacks>
__global__ __launch_bounds__(kThreads) void combine_kernel(const CombineParams p, const int slabs) {
  using Vector = Pack<In, kPack>;
  const int packs = p.width / kPack, lane = threadIdx.x % 32;
  const int64_t token = blockIdx.x / slabs;
  const int first_pack = blockIdx.x % slabs * kPacks * blockDim.x + threadIdx.x;
  await_earlier_kernels();

  float sums[kPacks][kPack] = {};
  const auto read = [&](const void* rows, int64_t row, Vector(&values)[kPacks]) {
    for (int j = 0, pack = first_pack; j < kPacks; ++j, pack += blockDim.x) {
      if (pack < packs)
        values[j] = load_once(static_cast<const Vector*>(rows) + row * packs + pack);
    }
  };
  const auto add = [&](float weight, const Vector(&values)[kPacks]) {
    for (int j = 0; j < kPacks; ++j) {
      for (int i = 0; i < kPack; ++i)
        sums[j][i] = fmaf(weight, float(values[j].values[i]), sums[j][i]);
    }
  };

  float kept_weight = 0.f;
  bool faulty = false;
  // Each lane looks up one pair, and the warp then visits those that have a row.
  for (int first = 0; first < p.map.choices; first += 32) {
    const int choice = first + lane;
    const bool exists = choice < p.map.choices;
    const float my_weight =
        exists && p.weights.data ? load(p.weights, token * p.map.choices + choice) : 1.f;
    const int my_row = exists ? p.map.row(token, choice) : kNoRow;
    faulty |= __any_sync(kWholeWarp, my_row == kBadRow);
    for (unsigned left = __ballot_sync(kWholeWarp, my_row >= 0); left != 0;) {
      Vector values[kRows][kPacks];
      float weights[kRows];
      const int count = __popc(left);
#pragma unroll
      for (int k = 0; k < kRows; ++k, left &= left - 1) {
        const int row = __shfl_sync(kWholeWarp, my_row, __ffs(left) - 1);
        weights[k] = __shfl_sync(kWholeWarp, my_weight, __ffs(left) - 1);
        if (k < count) read(p.rows.data, row, values[k]);
      }
#pragma unroll
      for (int k = 0; k < kRows; ++k) {
        if (k < count) add(weights[k], values[k]), kept_weight += weights[k];
      }
    }
  }
  if (faulty || (p.normalize && kept_weight > 0.f)) {
    const float factor = faulty ? NAN : 1.f / kept_weight;
    for (auto& pack : sums) {
      for (float& sum : pack) sum *= factor;
    }
  }
  if (p.extra) {
    Vector values[kPacks];
    read(p.extra, token, values);
    add(p.extra_logits ? ExactMath::sigmoid(p.extra_logits[token]) : 1.f, values);
  }
  for (int j = 0, pack = first_pack; j < kPacks; ++j, pack += blockDim.x) {
    Pack<Out, kPack> result;
    for (int i = 0; i < kPack; ++i) result.values[i] = Out(sums[j][i]);
    if (pack < packs)
      store_once(static_cast<Pack<Out, kPack>*>(p.out.data) + token * packs + pack, result);
  }
}

template <class In, class Out, int kPack, int kRows, int kPacks>
Status launch_combine(const CombineParams& params, const Gpu& gpu) {
  const int threads_needed = ceil_div(params.width / kPack, kPacks);
  const int slabs = ceil_div(threads_needed, kThreads);
  const int64_t blocks = int64_t{params.map.tokens} * slabs;
  if (blocks > INT32_MAX) return {"combine: the output is too large for one launch"};
  const Grid grid{dim3(blocks), 32 * ceil_div(threads_needed, 32 * slabs)};
  return launch("combine", combine_kernel<In, Out, kPack, kRows, kPacks>, grid, gpu, params, slabs);
}

template <class In, class Out>
Status choose_loads(const CombineParams& p, const Gpu& gpu) {
  constexpr int kPack = 16 / sizeof(In);
  const int64_t row_bytes = p.width * sizeof(In);
  if (!rows_aligned(p.rows.data, row_bytes) || !rows_aligned(p.extra, 0) ||
      !rows_aligned(p.out.data, 0)) {
    return launch_combine<In, Out, 1, 4, 2>(p, gpu);
  }
  return p.map.choices <= 2 ? launch_combine<In, Out, kPack, 2, 2>(p, gpu)
                            : launch_combine<In, Out, kPack, 4, 1>(p, gpu);
}

}  // namespace

Status run(const CombineParams& params, const Gpu& gpu) {
  return with_row_type(params.out.dtype, [&](auto type) {
    using Out = decltype(type);
    if constexpr (sizeof(Out) == 2) {
      if (params.rows.dtype == DType::kFloat32) return choose_loads<float, Out>(params, gpu);
    }
    return choose_loads<Out, Out>(params, gpu);
  });
}

}  // namespace paddle_moe
