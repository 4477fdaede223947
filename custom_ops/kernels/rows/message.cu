// Packing and unpacking are the row copy, in which a token's first block also moves its trailer.
#include "kernels/rows/message.h"
#include "kernels/rows/spread.cuh"

namespace paddle_moe {
namespace {

// The launch before has often written x, or is NCCL's.
struct MessageRows : spread::MappedRows {
  static constexpr bool kReadsEarly = false;
};

struct PackedRows : MessageRows {
  PackParams p;

  // FP8's scales join x's bursts. Fetching the weights and ids too gains nothing.
  __device__ void prefetch_trailers(int64_t first, int tokens) const {
    constexpr int kLineWords = 32;
#pragma unroll 1
    for (int i = 0; i < tokens * p.layout.scales; i += kLineWords)
      prefetch_line(p.scales + first * p.layout.scales + i);
  }

  __device__ uint32_t read_trailer(int64_t token) const {
    return p.trailer_word(token, threadIdx.x);
  }

  __device__ void write_trailer(int64_t token, const int* rows, uint32_t first_word) const {
    for (int i = threadIdx.x; i < p.layout.trailer_words(); i += blockDim.x) {
      const uint32_t word = i == threadIdx.x ? first_word : p.trailer_word(token, i);
      for (int k = 0; k < p.copy.map.choices; ++k) {
        if (rows[k] >= 0) __stcs(p.layout.trailer(p.copy.rows, rows[k]) + i, word);
      }
    }
  }

  template <class Zero>
  __device__ void finish(const SpreadParams& copy, int block, Zero&&) const {
    MappedRows::finish(copy, block, [&](int64_t row) {
      for (int i = threadIdx.x; i < p.layout.trailer_words(); i += blockDim.x)
        p.layout.trailer(copy.rows, row)[i] = 0;
    });
  }
};

struct UnpackedRows : MessageRows {
  static constexpr int kMostTurns = 3;

  UnpackParams p;

  __device__ uint32_t read_trailer(int64_t row) const {
    return threadIdx.x < p.layout.trailer_words() ? word(row, threadIdx.x) : 0;
  }

  __device__ void write_trailer(int64_t row, const int*, uint32_t first_word) const {
    for (int i = threadIdx.x; i < p.layout.trailer_words(); i += blockDim.x)
      p.record(row, i, i == threadIdx.x ? first_word : word(row, i));
  }

  __device__ uint32_t word(int64_t row, int i) const {
    return __ldcs(p.layout.trailer(p.copy.x.data, row) + i);
  }
};

}  // namespace

Status run(const PackParams& p, const Gpu& gpu) {
  return spread::copy_bytes(p.copy, PackedRows{{}, p}, gpu);
}

Status run(const UnpackParams& p, const Gpu& gpu) {
  return spread::copy_bytes(p.copy, UnpackedRows{{}, p}, gpu);
}

}  // namespace paddle_moe
