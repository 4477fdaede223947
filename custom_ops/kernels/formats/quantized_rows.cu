// Eight lanes take a few blocks, with all their loads in flight.
#include "kernels/formats/quantized_rows.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 2;  // of each eight lanes

// The grid is (blocks of a row) × (sets of kRows rows), flattened over teams of eight lanes.
template <class T>
__global__ __launch_bounds__(kThreads) void quantize_rows_kernel(const QuantizeRowsParams p) {
  const int blocks = ceil_div(p.width, kScaleBlock);
  const int64_t team = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kBlockLanes;
  const int64_t first_row = team / blocks * kRows;
  const int column = team % blocks * kScaleBlock + threadIdx.x % kBlockLanes * kLaneValues;
  if (!p.reads_early) await_earlier_kernels();
  LaneValues<T> values[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = lesser<int64_t>(first_row + i, p.rows - 1);
    values[i] =
        LaneValues<T>::read(static_cast<const T*>(p.x.data) + row * p.width, column, p.width);
  }
  QuantizedLane lanes[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) lanes[i] = quantize_block(values[i], p.out.is_ue8m0);
  if (p.reads_early) await_earlier_kernels();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = first_row + i;
    if (row >= p.rows) break;
    if (!p.positions) lanes[i].write(p.out, row, column, p.width);
#pragma unroll 4
    for (int choice = 0; choice < p.choices; ++choice)
      lanes[i].write(p.out, p.positions[row * p.choices + choice], column, p.width);
  }
}

}  // namespace

Status run(const QuantizeRowsParams& p, const Gpu& gpu) {
  const int64_t teams = int64_t{ceil_div(p.rows, kRows)} * ceil_div(p.width, kScaleBlock);
  const Grid grid{dim3(ceil_div(teams, kThreads / kBlockLanes)), kThreads};
  return with_type(p.x.dtype, [&](auto type) {
    return launch("quantising rows", quantize_rows_kernel<decltype(type)>, grid, gpu, p);
  });
}

}  // namespace paddle_moe
