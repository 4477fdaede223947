// A block's copies of an operand into swizzled lines, a K step at a time, by cp.async.
//
// Both copies give zeros past the end of K, and read no memory there. So a pipeline may run on past
// its last step without a branch.
#pragma once

#include "kernels/arch/lines.h"
#include "kernels/arch/sm80/instructions.cuh"

namespace paddle_moe::sm80 {

constexpr int kThreads = 256;
constexpr int kChunkBytes = 16, kLineChunks = kLineBytes / kChunkBytes;

// The swizzle lets ldmatrix read the same chunk of eight lines at once.
__device__ __forceinline__ uint32_t swizzled(unsigned line, unsigned chunk) {
  return line * kLineBytes + (chunk ^ line % kLineChunks) * kChunkBytes;
}

// For a matrix with K along its rows. Each of up to kLines rows gets a line.
template <int kLines>
class KMajorCopy {
  static constexpr int kPassLines = kThreads / kLineChunks, kPasses = kLines / kPassLines;

 public:
  // row_of(line) is the line's row. If that is negative, the line keeps stale values.
  template <class RowOf>
  __device__ __forceinline__ KMajorCopy(const void* matrix, int row_bytes, int first_byte,
                                        int end_byte, RowOf&& row_of)
      : row_bytes_(row_bytes) {
    first_byte += threadIdx.x % kLineChunks * kChunkBytes;
    next_ = static_cast<const char*>(matrix) + first_byte;
    bytes_left_ = end_byte - first_byte;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = row_of(pass * kPassLines + threadIdx.x / kLineChunks);
  }

  __device__ __forceinline__ void load(uint32_t lines) {
    for_each_chunk(lines, [&](uint32_t chunk, int row) {
      copy_chunk(chunk, next_, row, row_bytes_, bytes_left_ > 0 ? kChunkBytes : 0);
    });
    next_ += kLineBytes, bytes_left_ -= kLineBytes;
  }

  // Calls f(its address, its row) for each chunk that this thread copies.
  template <class F>
  __device__ __forceinline__ void for_each_chunk(uint32_t lines, F&& f) const {
    lines += swizzled(threadIdx.x / kLineChunks, threadIdx.x % kLineChunks);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (rows_[pass] >= 0) f(lines + pass * kPassLines * kLineBytes, rows_[pass]);
    }
  }

 private:
  const char* next_;
  int row_bytes_, bytes_left_;
  int rows_[kPasses];
};

// For a matrix with a row for each k. Each k gets a line in each of kBoxCount boxes.
template <int kBoxCount>
class MnMajorCopy {
 public:
  static constexpr int kRowThreads = kBoxCount * kLineChunks;
  static constexpr int kPassLines = kThreads / kRowThreads, kPasses = kLine / kPassLines;

  // A thread copies eight columns of one box, for one k in each pass.
  __device__ static int box() { return threadIdx.x % kRowThreads / kLineChunks; }
  __device__ static int column() { return threadIdx.x % kLineChunks * 8; }
  __device__ static int k(int pass) { return pass * kPassLines + threadIdx.x / kRowThreads; }

  // `columns` is where the thread's begin in row 0. row_of(pass) gives a SourceRow.
  template <class RowOf>
  __device__ __forceinline__ static void load(uint32_t boxes, const char* columns, int row_bytes,
                                              RowOf&& row_of) {
    boxes += box() * kBoxBytes + swizzled(k(0), threadIdx.x % kLineChunks);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto [row, exists] = row_of(pass);
      copy_chunk(boxes + pass * kPassLines * kLineBytes, columns, row, row_bytes,
                 exists ? kChunkBytes : 0);
    }
  }
};

struct SourceRow {
  int row;
  bool exists;
};

}  // namespace paddle_moe::sm80
