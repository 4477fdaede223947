// The message that carries tokens between ranks. A token's row holds its x, and then a trailer of
// 32-bit words: x's FP8 scales, if it has any, its routing weights and its expert ids.
//
// A message's gradient has the same layout, with no ids.
#pragma once

#include "kernels/rows/spread.h"

namespace paddle_moe {

// The places and sizes are in words.
struct MessageLayout {
  static constexpr int kAlignment = 16;  // A row shares none of DRAM's 64-byte units with another.

  int x_words, scales, top_k;

  MOE_HOST_DEVICE int weights_at() const { return x_words + scales; }
  MOE_HOST_DEVICE int used() const { return weights_at() + 2 * top_k; }
  MOE_HOST_DEVICE int words() const { return ceil_div(used(), kAlignment) * kAlignment; }
  MOE_HOST_DEVICE int trailer_words() const { return words() - x_words; }

  MOE_HOST_DEVICE uint32_t* trailer(const void* message, int64_t row) const {
    return static_cast<uint32_t*>(const_cast<void*>(message)) + row * words() + x_words;
  }
};

// Ids travel as one more than they are. So a trailer of zeros has no expert, and that is all that a
// row of no token gets.
struct PackParams {
  SpreadParams copy;  // from x into the message
  MessageLayout layout;
  const uint32_t* scales;   // [T,scales], float32
  const uint32_t* weights;  // [T,K], float32
  Integers expert_ids;      // [T,K], optional
  int experts = 0;

  MOE_HOST_DEVICE uint32_t trailer_word(int64_t token, int i) const {
    if (i < layout.scales) return scales[token * layout.scales + i];
    const int top_k = layout.top_k, choice = i - layout.scales;
    if (choice < top_k) return weights[token * top_k + choice];
    if (choice >= 2 * top_k || !expert_ids.data) return 0;
    const int64_t id = expert_ids[token * top_k + choice - top_k];
    return id >= 0 && id < experts ? id + 1 : 0;
  }
};

struct UnpackParams {
  SpreadParams copy;  // from the message into x, row by row
  MessageLayout layout;
  uint32_t* scales;
  uint32_t* weights;
  int32_t* expert_ids;  // They count from first_expert, so other ranks' lie outside this rank's.
  int first_expert;

  MOE_HOST_DEVICE void record(int64_t row, int i, uint32_t word) const {
    const int top_k = layout.top_k, choice = i - layout.scales;
    if (choice < 0) {
      scales[row * layout.scales + i] = word;
    } else if (choice < top_k) {
      weights[row * top_k + choice] = word;
    } else if (choice < 2 * top_k) {
      expert_ids[row * top_k + choice - top_k] = int(word) - 1 - first_expert;
    }
  }
};

Status run(const PackParams& params, const Cpu& cpu);
Status run(const PackParams& params, const Gpu& gpu);
Status run(const UnpackParams& params, const Cpu& cpu);
Status run(const UnpackParams& params, const Gpu& gpu);

}  // namespace paddle_moe
