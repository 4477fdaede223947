// The quantised formats, and the order in which kernels read their weights.
#pragma once

#include "kernels/common/dtype.h"

namespace paddle_moe {

// Exported models store these numbers, and weights in the order that they name: only append.
enum class Format { kUnquantized, kFp8, kInt8, kInt4, kCount };

constexpr int kScaleBlock = 128;  // the inputs that share a scale; in FP8, the outputs too

// FP8 rows, of weights and of activations, are padded with zeros to 16 bytes for TMA.
MOE_HOST_DEVICE constexpr int fp8_width(int width) { return ceil_div(width, 16) * 16; }

// One expert's matrix in kernel order. Gate and up are `halves` of `features` outputs each.
//
// FP8    values [half,feature,depth]       scales [half,feature/128,depth/128]
// int8   values [tile,depth/64,4] boxes    scales [tile,1,4,64]
// int4   the same                          scales [tile,depth/128,4,64]
//
// A box holds 64 features by 64 inputs, in two's complement, as the 128 threads of a warpgroup want
// them for wgmma. A tile's four boxes have adjacent features; if gated, gate and up alternate.
// Zeros pad the features to whole tiles and the depth to 128.
struct KernelOrder {
  static constexpr int kBox = 64;
  static constexpr int kTileBoxes = 4;
  static constexpr int kTileColumns = kTileBoxes * kBox;

  Format format;
  int shape_k;  // in FP8 it includes the padding, if there is any
  int shape_n;
  int halves;

  MOE_HOST_DEVICE int bits() const { return format == Format::kInt4 ? 4 : 8; }
  MOE_HOST_DEVICE int blocks() const { return ceil_div(shape_k, kScaleBlock); }
  MOE_HOST_DEVICE int tiles() const { return ceil_div(shape_n * halves, kTileColumns); }
  MOE_HOST_DEVICE int box_bytes() const { return kBox * kBox * bits() / 8; }
  MOE_HOST_DEVICE int k_scales() const { return format == Format::kInt8 ? 1 : blocks(); }
  MOE_HOST_DEVICE int64_t tile_bytes() const {
    return int64_t{blocks()} * (kScaleBlock * kTileColumns / 8 * bits());
  }
  MOE_HOST_DEVICE int64_t tile_scales() const { return int64_t{k_scales()} * kTileColumns; }

  MOE_HOST_DEVICE int64_t bytes() const {
    return format == Format::kFp8 ? int64_t{halves} * shape_n * shape_k : tiles() * tile_bytes();
  }

  MOE_HOST_DEVICE int64_t scales() const {
    return format == Format::kFp8 ? scale_index(halves, 0, 0) : tiles() * tile_scales();
  }

  // Counted over all tiles.
  MOE_HOST_DEVICE int box(int half, int n) const { return n / kBox * halves + half; }

  // In bytes, of the box that holds a weight.
  MOE_HOST_DEVICE int64_t box_offset(int half, int n, int k) const {
    const int index = box(half, n);
    return index / kTileBoxes * tile_bytes() +
           int64_t{k / kBox * kTileBoxes + index % kTileBoxes} * box_bytes();
  }

  // Where a weight's lowest bit lies.
  MOE_HOST_DEVICE int64_t bit(int half, int n, int k) const {
    if (format == Format::kFp8) return 8 * ((int64_t{half} * shape_n + n) * shape_k + k);
    // A thread widens 16 pairs of adjacent inputs. A pair lies alike in the two halves of a word.
    const int thread = n % kBox / 16 * 32 + n % 8 * 4 + k % 8 / 2;
    const int pair = k % kBox / 8 * 2 + n % 16 / 8, word = pair * bits() / 16;
    const int byte = (word / 4 * 128 + thread) * 16 + word % 4 * 4 + k % 2 * 2;
    return 8 * (box_offset(half, n, k) + byte) + pair * bits() % 16;
  }

  MOE_HOST_DEVICE int64_t scale_index(int half, int n, int k) const {
    const int block = format == Format::kInt8 ? 0 : k / kScaleBlock;
    if (format == Format::kFp8) {
      return (int64_t{half} * ceil_div(shape_n, kScaleBlock) + n / kScaleBlock) * blocks() + block;
    }
    const int index = box(half, n);
    return index / kTileBoxes * tile_scales() + block * kTileColumns + index % kTileBoxes * kBox +
           n % kBox;
  }
};

}  // namespace paddle_moe
