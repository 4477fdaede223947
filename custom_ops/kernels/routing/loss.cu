// Integer atomics count the tallies. A warp then computes each token's term, and one block sums the
// terms in a fixed order, so that the loss has the same bits on every run.
#include "kernels/common/dtype.cuh"
#include "kernels/routing/histogram.cuh"
#include "kernels/routing/loss.h"
#include "kernels/routing/route.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kSumThreads = 1024;

__global__ void clear_tallies_kernel(const LossInputs in) {
  const int64_t cell = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_earlier_kernels();
  if (cell < in.tally_cells()) in.summary[cell] = 0;
}

// A block takes up to kThreads tokens of one sequence.
__global__ void tally_kernel(const TallyParams p) {
  extern __shared__ int bins[];
  const LossInputs& in = p.in;
  const int blocks_per_sequence = ceil_div(in.length, kThreads);
  const int sequence = blockIdx.x / blocks_per_sequence;
  const int offset = blockIdx.x % blocks_per_sequence * kThreads;
  const int size = lesser(in.length - offset, int{kThreads});
  const int64_t first = int64_t{sequence} * in.length + offset;
  const Tally batch = in.batch_tally(), own = in.sequence_tally(sequence);

  await_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x == 0) in.top_k() = p.top_k;
  const bool is_real = threadIdx.x < size && !p.finds_padding(first + threadIdx.x);
  if (threadIdx.x < size) in.is_padding(first + threadIdx.x) = !is_real;
  const int tokens = __syncthreads_count(is_real);
  if (threadIdx.x == 0 && tokens > 0) {
    atomicAdd(&batch.tokens(), tokens);
    if (atomicAdd(&own.tokens(), tokens) == 0) atomicAdd(&in.nonempty_sequences(), 1);
  }
  count_pairs(
      p.expert_ids, first * p.top_k, (first + size) * p.top_k, in.experts, bins,
      [&](int pair) { return !p.mask.is_padding(pair / p.top_k); },
      [&](int expert, int count) {
        atomicAdd(&batch.pairs(expert), count);
        atomicAdd(&own.pairs(expert), count);
      });
}

struct WarpReduce {
  template <class F>
  __device__ static Scorer softmax(int size, const F& f) {
    return warp_softmax(size, f);
  }

  template <class F>
  __device__ static float sum(int size, const F& f) {
    float total = 0.f;
    for (int i = threadIdx.x % 32; i < size; i += 32) total += f(i);
    return warp_sum(total);
  }
};

struct LogitRow {
  Floats logits;
  int64_t start;

  __device__ float operator()(int expert) const { return load(logits, start + expert); }
};

using WarpTokenLoss = TokenLoss<WarpReduce, LogitRow>;

__device__ int64_t token_of_warp() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

__global__ void terms_kernel(const LossParams p) {
  const int64_t token = token_of_warp();
  await_earlier_kernels();
  if (token >= p.in.tokens()) return;
  const LogitRow row{p.in.logits, token * p.in.experts};
  const float term = p.in.is_padding(token) ? 0.f : WarpTokenLoss(p.in, token, row).value();
  if (threadIdx.x % 32 == 0) p.terms[token] = term;
}

__global__ void __launch_bounds__(kSumThreads) sum_kernel(const LossParams p) {
  static_assert(kSumThreads == 32 * 32, "each lane of a warp reads one warp's sum");
  __shared__ double warp_sums[32];
  const auto add = [](double a, double b) { return a + b; };
  await_earlier_kernels();
  double sum = 0;
  for (int64_t t = threadIdx.x; t < p.in.tokens(); t += kSumThreads) sum += p.terms[t];
  sum = warp_reduce(sum, add);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_reduce(warp_sums[threadIdx.x % 32], add);
  if (threadIdx.x == 0) *p.loss = sum;
}

__global__ void gradient_kernel(const LossGradientParams p) {
  const int64_t token = token_of_warp();
  const int lane = threadIdx.x % 32;
  await_earlier_kernels();
  if (token >= p.in.tokens()) return;
  const LogitRow row{p.in.logits, token * p.in.experts};
  if (p.in.is_padding(token)) {
    for (int e = lane; e < p.in.experts; e += 32) store(p.d_logits, row.start + e, 0.f);
    return;
  }
  const WarpTokenLoss loss(p.in, token, row);
  const float d_loss = *p.d_loss;
  for (int e = lane; e < p.in.experts; e += 32) {
    store(p.d_logits, row.start + e, d_loss * loss.gradient(e));
  }
}

Grid warp_per_token(const LossInputs& in) {
  return {dim3(ceil_div(in.tokens(), kWarps)), kThreads};
}

}  // namespace

Status run(const TallyParams& params, const Gpu& gpu) {
  const LossInputs& in = params.in;
  const Grid cells{dim3(ceil_div(in.tally_cells(), kThreads)), kThreads};
  const Status status = launch("clearing the tallies", clear_tallies_kernel, cells, gpu, in);
  if (!status.ok()) return status;
  const Grid runs{dim3(in.sequences * ceil_div(in.length, kThreads)), kThreads,
                  in.experts * sizeof(int)};
  return launch("the tally", tally_kernel, runs, gpu, params);
}

Status run(const LossParams& params, const Gpu& gpu) {
  if (params.in.tokens() > 0) {
    const Status status = launch("the loss", terms_kernel, warp_per_token(params.in), gpu, params);
    if (!status.ok()) return status;
  }
  return launch("the loss's sum", sum_kernel, {dim3(1), kSumThreads}, gpu, params);
}

Status run(const LossGradientParams& params, const Gpu& gpu) {
  return launch("the loss's gradient", gradient_kernel, warp_per_token(params.in), gpu, params);
}

}  // namespace paddle_moe
