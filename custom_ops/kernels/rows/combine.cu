// A thread sums one pack of columns of one token, with several rows' loads in flight.
#include <algorithm>

#include "kernels/common/activation.h"
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

// Rows are read once. Saying so keeps in L2 the rows that the GEMM wrote last, until their turn.
template <class Vector>
__device__ Vector load_once(const Vector* source) {
  if constexpr (sizeof(Vector) == sizeof(uint4)) {
    const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(source));
    return reinterpret_cast<const Vector&>(bits);
  } else {
    return *source;
  }
}

template <class T, int kPack>
__global__ __launch_bounds__(kThreads) void combine_kernel(const CombineParams p) {
  using Vector = Pack<T, kPack>;
  const int64_t packs = p.width / kPack;
  const int slabs = ceil_div(p.width / kPack, kThreads);
  const int64_t token = blockIdx.x / slabs;
  const int pack = blockIdx.x % slabs * kThreads + threadIdx.x;
  await_earlier_kernels();
  if (pack >= packs) return;

  float sums[kPack] = {};
  const auto add = [&](float weight, const Vector& row) {
    for (int i = 0; i < kPack; ++i) sums[i] = fmaf(weight, row.values[i], sums[i]);
  };
  for (int first = 0; first < p.choices; first += kRowsInFlight) {
    const int64_t pair = token * p.choices + first;
    int rows[kRowsInFlight];
    Vector values[kRowsInFlight];
    for (int k = 0; k < kRowsInFlight; ++k) {
      rows[k] = first + k >= p.choices ? -1 : (p.token_rows ? p.token_rows[pair + k] : pair + k);
    }
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (rows[k] < 0) continue;
      values[k] = load_once(static_cast<const Vector*>(p.rows) + rows[k] * packs + pack);
    }
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (rows[k] >= 0) add(p.weights.data ? load(p.weights, pair + k) : 1.f, values[k]);
    }
  }
  if (p.extra) {
    add(p.extra_logits ? Sigmoid{}(p.extra_logits[token]) : 1.f,
        load_once(static_cast<const Vector*>(p.extra) + token * packs + pack));
  }
  Vector result;
  for (int i = 0; i < kPack; ++i) result.values[i] = sums[i];
  static_cast<Vector*>(p.out.data)[token * packs + pack] = result;
}

template <class T, int kPack>
Status launch_combine(const CombineParams& params, const Gpu& gpu) {
  const int64_t blocks = int64_t{params.tokens} * ceil_div(params.width / kPack, kThreads);
  if (blocks > INT32_MAX) return {"combine: the output is too large for one launch"};
  return launch("combine", combine_kernel<T, kPack>, {dim3(blocks), kThreads}, gpu, params);
}

}  // namespace

Status run(const CombineParams& params, const Gpu& gpu) {
  return with_type(params.out.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t row_bytes = params.width * sizeof(T);
    const bool aligned = rows_aligned(params.rows, row_bytes) &&
                         rows_aligned(params.extra, row_bytes) &&
                         rows_aligned(params.out.data, row_bytes);
    return aligned ? launch_combine<T, 16 / sizeof(T)>(params, gpu)
                   : launch_combine<T, 1>(params, gpu);
  });
}

}  // namespace paddle_moe
