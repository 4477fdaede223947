// Short sequences are ranked by counting, in one launch; long ones by CUB's stable radix sort.
#include <algorithm>
#include <cub/device/device_segmented_radix_sort.cuh>

#include "kernels/common/dtype.cuh"
#include "kernels/routing/expert_choice.h"
#include "kernels/routing/route.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kLongestCounted = 1024;

__global__ void softmax_kernel(const ExpertChoiceParams p) {
  const int64_t token = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  await_earlier_kernels();
  if (token >= p.sequences * p.length) return;
  const auto logit = [&](int e) { return load(p.gate, token * p.experts + e); };
  const Scorer score = warp_softmax(p.experts, logit);
  for (int e = threadIdx.x % 32; e < p.experts; e += 32) {
    p.probabilities[token * p.experts + e] = score(logit(e));
  }
}

// A block ranks one list.
__global__ void count_ranks_kernel(const ExpertChoiceParams p) {
  __shared__ uint32_t keys[kLongestCounted];
  await_earlier_kernels();
  for (int token = threadIdx.x; token < p.length; token += kThreads)
    keys[token] = p.key(blockIdx.x, token);
  __syncthreads();
  for (int64_t token = threadIdx.x; token < p.ranks(); token += kThreads) {
    int rank = token;
    if (token < p.length) {
      const uint32_t key = keys[token];
      rank = 0;
      for (int other = 0; other < p.length; ++other) {
        rank += keys[other] > key || (keys[other] == key && other < token);
      }
    }
    p.record(blockIdx.x, rank, token);
  }
}

// The arrays of the sort, inside the scratch memory. Keys and tokens are [lists,S].
struct Sort {
  cub::DoubleBuffer<uint32_t> keys, tokens;
  int32_t* offsets;  // [lists + 1]
  void* rest;
  int lists, entries;

  explicit Sort(const ExpertChoiceParams& p)
      : lists(p.sequences * p.experts), entries(lists * p.length) {
    auto* words = static_cast<uint32_t*>(p.scratch);
    const size_t size = entries;
    keys = {words, words + size};
    tokens = {words + 2 * size, words + 3 * size};
    offsets = reinterpret_cast<int32_t*>(words + 4 * size);
    rest = offsets + lists + 1;
  }

  size_t own_bytes() const { return (4 * size_t(entries) + lists + 1) * sizeof(uint32_t); }

  // With no `storage`, only sets `bytes`.
  cudaError_t sort(void* storage, size_t& bytes, const Gpu& gpu) {
    return cub::DeviceSegmentedRadixSort::SortPairsDescending(
        storage, bytes, keys, tokens, entries, lists, offsets, offsets + 1, 0, 32,
        static_cast<cudaStream_t>(gpu.stream));
  }
};

__global__ void write_keys_kernel(const ExpertChoiceParams p, Sort sort) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_earlier_kernels();
  if (i >= sort.entries) return;
  if (i <= sort.lists) sort.offsets[i] = i * p.length;
  sort.keys.Current()[i] = p.key(i / p.length, i % p.length);
  sort.tokens.Current()[i] = i % p.length;
}

__global__ void record_sorted_kernel(const ExpertChoiceParams p, Sort sort) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t list = i / p.ranks(), rank = i % p.ranks();
  await_earlier_kernels();
  if (list >= sort.lists) return;
  p.record(list, rank, rank < p.length ? sort.tokens.Current()[list * p.length + rank] : 0);
}

Grid grid_of(int64_t threads) {
  return {dim3(std::max<int64_t>(1, ceil_div(threads, kThreads))), kThreads};
}

}  // namespace

size_t scratch_bytes(const ExpertChoiceParams& p, const Gpu& gpu) {
  if (p.length <= kLongestCounted) return 0;
  Sort sort(p);
  size_t cub_bytes = 0;
  sort.sort(nullptr, cub_bytes, gpu);  // The real call will report any error.
  return sort.own_bytes() + cub_bytes;
}

Status run(const ExpertChoiceParams& p, const Gpu& gpu) {
  const char* name = "expert choice";
  const int64_t lists = p.sequences * p.experts;
  const Status scored =
      launch(name, softmax_kernel, grid_of(32ll * p.sequences * p.length), gpu, p);
  if (!scored.ok()) return scored;
  if (p.length <= kLongestCounted)
    return launch(name, count_ranks_kernel, grid_of(lists * kThreads), gpu, p);

  Sort sort(p);
  size_t bytes = SIZE_MAX;  // CUB only checks this, and scratch_bytes() gave it enough.
  const Status written = launch(name, write_keys_kernel, grid_of(sort.entries), gpu, p, sort);
  if (!written.ok()) return written;
  if (const cudaError_t error = sort.sort(sort.rest, bytes, gpu)) return to_status(error, name);
  return launch(name, record_sorted_kernel, grid_of(lists * p.ranks()), gpu, p, sort);
}

}  // namespace paddle_moe
