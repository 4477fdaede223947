// The kernel order of formats that are dequantised in registers. Each thread of a warpgroup finds
// the codes of its MMA fragments side by side, so that it reads them 16 bytes at a time.
//
//   values  [tile,K/64,4] boxes
//   scales  [tile,K/scale row,256 columns,groups in a scale row], or as the format rearranges a row
//
// A box holds 64 columns by 64 inputs. A tile's four boxes have adjacent columns; if the matrix is
// gated, gate and up alternate. Zeros pad the columns to whole tiles, and K to a multiple of 128.
//
// A thread has 16 pairs of adjacent inputs in a box. Pair p lies in column n + 8·(p % 2), at input
// k + 8·(p / 2). The format's put() and get() place a pair's first code in a 32-bit word, and the
// second lies 16 bits further round.
//
// If pairs do not fill a word evenly, the format divides a box into kPlanes planes. Each is laid
// out like a box of narrower codes, and put() and get() deal with the bits that one plane holds.
#pragma once

#include <cstring>

#include "kernels/formats/weights.h"

namespace paddle_moe {

MOE_HOST_DEVICE uint32_t rotate_right(uint32_t word, int bits) {
  return word >> bits | word << (32 - bits) % 32;
}

template <class F>
struct FragmentOrder : MatrixShape {
  static constexpr bool kIsRowMajor = false;
  static constexpr int kBox = 64, kTileBoxes = 4, kTileColumns = kTileBoxes * kBox;
  static constexpr int kBoxBytes = kBox * kBox * F::kBits / 8;
  static constexpr int kBlockBytes = kScaleBlock * kTileColumns * F::kBits / 8;
  static constexpr int kPlaneBits = F::kBits / F::kPlanes, kPlaneBytes = kBoxBytes / F::kPlanes;
  static constexpr int kWordPairs = 16 / kPlaneBits, kWordK = 4 * kWordPairs;

  // A row of a tile's scales covers this many inputs, unless one row covers them all.
  static constexpr int kScaleRowK = F::kGroupK > kBox ? F::kGroupK : kBox;
  static constexpr int kRowScales = kTileColumns * (F::kGroupK ? kScaleRowK / F::kGroupK : 1);

  int trailer_bytes = 0;  // that a format puts after the codes of each 128 inputs

  MOE_HOST_DEVICE explicit FragmentOrder(MatrixShape shape, Variant = {}) : MatrixShape(shape) {}

  MOE_HOST_DEVICE int blocks() const { return ceil_div(shape_k, kScaleBlock); }
  MOE_HOST_DEVICE int tiles() const { return ceil_div(columns(), kTileColumns); }
  MOE_HOST_DEVICE int padded_k() const { return blocks() * kScaleBlock; }
  MOE_HOST_DEVICE int padded_n() const { return tiles() * kTileColumns / halves; }
  MOE_HOST_DEVICE int scale_rows() const {
    return F::kGroupK ? blocks() * (kScaleBlock / kScaleRowK) : 1;
  }
  MOE_HOST_DEVICE int block_bytes() const { return kBlockBytes + trailer_bytes; }
  MOE_HOST_DEVICE int64_t tile_bytes() const { return int64_t{blocks()} * block_bytes(); }
  MOE_HOST_DEVICE int64_t tile_scales() const { return int64_t{scale_rows()} * kRowScales; }

  MOE_HOST_DEVICE Axes value_axes() const { return {tiles(), blocks(), block_bytes()}; }
  MOE_HOST_DEVICE Axes scale_axes() const {
    if (!F::kGroupK) return {tiles(), 1, kRowScales};
    return {tiles(), blocks(), kScaleBlock / kScaleRowK * kRowScales};
  }

  // The first byte of the four boxes that hold input k, within a tile.
  MOE_HOST_DEVICE int64_t line_start(unsigned k) const {
    return int64_t{k / kBox} * kTileBoxes * kBoxBytes + int64_t{k / kScaleBlock} * trailer_bytes;
  }

  MOE_HOST_DEVICE int64_t scale_index(int half, int n, int k) const {
    const int index = box(half, n), row = F::kGroupK ? k / kScaleRowK : 0;
    return index / kTileBoxes * tile_scales() + int64_t{row} * kRowScales +
           F::scale_place(index % kTileBoxes * kBox + n % kBox, k % kScaleRowK);
  }

  // The words that hold a slice. They belong to four threads.
  struct Slice {
    struct alignas(2 * kPlaneBits) Words {
      uint32_t words[kSliceK / kWordK];
    } threads[F::kPlanes][4];
    int first_pair;

    MOE_HOST_DEVICE Code<F> code(int i) const {
      Code<F> bits = 0;
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        const uint32_t word = rotate_right(threads[plane][i % 8 / 2].words[i / kWordK], i % 2 * 16);
        bits |= F::get(word, i % kWordK / 8 * 2 + first_pair, plane);
      }
      return bits;
    }
  };

  // `values` must start at a multiple of 16 bytes.
  MOE_HOST_DEVICE Slice slice(const uint8_t* values, int half, int n, int k) const {
    const uint8_t* first = values + byte_index(half, n, k);
    Slice slice{{}, n % 16 / 8};
    for (int plane = 0; plane < F::kPlanes; ++plane, first += kPlaneBytes) {
      for (int t = 0; t < 4; ++t)
        slice.threads[plane][t] = *reinterpret_cast<const typename Slice::Words*>(first + 16 * t);
    }
    return slice;
  }

  MOE_HOST_DEVICE void read_slice(const uint8_t* values, int half, int n, int k,
                                  Code<F> (&codes)[kSliceK]) const {
    const uint8_t* first = values + byte_index(half, n, k);
    Slice slice{{}, n % 16 / 8};
    for (int plane = 0; plane < F::kPlanes; ++plane, first += kPlaneBytes) {
      for (int t = 0; t < 4; ++t)
        memcpy(&slice.threads[plane][t], first + 16 * t, sizeof(typename Slice::Words));
    }
    for (int i = 0; i < kSliceK; ++i) codes[i] = slice.code(i);
  }

  // code_at(n, k) gives any code of the half. Columns n and n + 8 share words, which n writes.
  template <class CodeAt>
  MOE_HOST_DEVICE void write_slice(uint8_t* values, int half, int n, int first_k,
                                   CodeAt&& code_at) const {
    if (n % 16 >= 8) return;
    for (int i = 0; i < 4 * kSliceK / kWordK; ++i) {
      const int k = first_k + i / 4 * kWordK + i % 4 * 2;
      uint32_t words[F::kPlanes] = {};
      for (int j = 0; j < 2 * kWordPairs; ++j) {
        const int pair = j / 2;
        const Code<F> code = code_at(n + pair % 2 * 8, k + pair / 2 * 8 + j % 2);
        for (int plane = 0; plane < F::kPlanes; ++plane)
          words[plane] |= rotate_right(F::put(code, pair, plane), j % 2 * 16);
      }
      uint8_t* first = values + byte_index(half, n, k);
      for (int plane = 0; plane < F::kPlanes; ++plane)
        *reinterpret_cast<uint32_t*>(first + plane * kPlaneBytes) = words[plane];
    }
  }

 protected:
  // Boxes are counted over all tiles.
  MOE_HOST_DEVICE int box(int half, int n) const { return n / kBox * halves + half; }

  // The first byte of the word that holds a code, in the first plane.
  MOE_HOST_DEVICE int64_t byte_index(int half, int n, int k) const {
    const int index = box(half, n), word = k % kBox / kWordK;
    const int thread = n % kBox / 16 * 32 + n % 8 * 4 + k % 8 / 2;
    return index / kTileBoxes * tile_bytes() + line_start(k) + index % kTileBoxes * kBoxBytes +
           (word / 4 * 128 + thread) * 16 + word % 4 * 4;
  }
};

}  // namespace paddle_moe
