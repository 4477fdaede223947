// How accumulators become rows. A warp passes a band of them at a time through shared memory, so
// that each lane gets eight adjacent columns of one row, in each of the warp's two boxes.
#pragma once

#include "kernels/common/terms.cuh"
#include "kernels/formats/sm80.cuh"

namespace paddle_moe::sm80 {

using Results = float[kConsumerBoxes][8];

template <class Warp>
class Transposer {
  using Accumulators = typename Warp::Accumulators;
  static constexpr int kColumns = Warp::kFragments / kConsumerBoxes * 16;  // of each box
  static constexpr int kRowLanes = kColumns / 8, kBandRows = 32 / kRowLanes;
  static constexpr int kBandGroups = kBandRows / 8, kBands = 8 / kBandGroups;

 public:
  // These place a lane's results in the tile. The column counts within each box.
  __device__ static int row(int band) { return first_row(band) + threadIdx.x % 32 / kRowLanes; }
  __device__ static int column() { return Warp::first_column() + threadIdx.x % kRowLanes * 8; }

  // Calls f(band, results) for each band that has one of the first `rows` rows. This is a loop, so
  // f may be long.
  template <class F>
  __device__ __forceinline__ void for_each_band(const Accumulators& acc, int rows, F&& f) {
    auto& mine = warps_[threadIdx.x / 32].floats;
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int band = 0; first_row(band) < rows; ++band) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kBands; ++j) {
        if (j != band) continue;
#pragma unroll
        for (int n = 0; n < 4 * kBandGroups * Warp::kFragments; ++n) {
          const int fragment = n % Warp::kFragments, i = n / Warp::kFragments;
          const int column = fragment % 2 * kColumns + fragment / 2 * 16 + i / 2 % 2 * 8 + lane / 4;
          store_shared(mine[i / 4 * 8 + lane % 4 * 2 + i % 2][column],
                       acc[fragment][4 * kBandGroups * j + i]);
        }
      }
      __syncwarp();
      alignas(16) Results results;
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        reinterpret_cast<Pack<float, 8>&>(results[box]) = reinterpret_cast<Pack<float, 8>&>(
            mine[lane / kRowLanes][box * kColumns + lane % kRowLanes * 8]);
      }
      f(band, results);
    }
  }

  // Stores the results as they are, which lets a wide warp round them first and move half the
  // bytes. `out` is the tile's first element, and `columns` counts from there.
  template <class T>
  __device__ __forceinline__ void store_plain(const Accumulators& acc, T* out, int64_t stride,
                                              int rows, int columns) {
    static_assert(kBandGroups == 1);
    auto& mine = warps_[threadIdx.x / 32].pairs;
    const int lane = threadIdx.x % 32, n = Warp::first_box() * kLine + column();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (first_row(band) >= rows) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * Warp::kFragments; ++i) {
        const float* two = acc[i / 2] + 4 * band + i % 2 * 2;
        mine[i / 2 % 2][i / 4 * 2 + i % 2][lane / 4][lane % 4] = pack<T>(two[0], two[1]);
      }
      __syncwarp();
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        // Matrix m has the columns 2m and 2m + 1 of each lane's eight.
        uint4 eight;
        load_matrices<true>(shared_address(mine[box][lane % 8 / 2][lane / 8 * 2 + lane % 2]),
                            &eight.x);
        if (row(band) < rows && n + box * kLine < columns)
          *reinterpret_cast<uint4*>(out + row(band) * stride + n + box * kLine) = eight;
      }
    }
  }

 private:
  __device__ static int first_row(int band) {
    return Warp::first_row() + Warp::row_offset(band * kBandGroups);
  }

  // The padding spreads both the stores and the loads over the banks.
  union alignas(16) {
    float floats[kBandRows][kConsumerBoxes * kColumns + 4];
    uint32_t pairs[kConsumerBoxes][kRowLanes][8 + 2][4];  // of rows, for each column
  } warps_[kThreads / 32];
};

template <class T>
__device__ __forceinline__ void store_eight(void* matrix, int64_t index, const float (&values)[8]) {
  *reinterpret_cast<uint4*>(static_cast<T*>(matrix) + index) = {
      pack<T>(values[0], values[1]), pack<T>(values[2], values[3]), pack<T>(values[4], values[5]),
      pack<T>(values[6], values[7])};
}

}  // namespace paddle_moe::sm80
