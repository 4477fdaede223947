// How the tuned kernels divide a matrix. They swap A and B: weights lie on the MMA's M side, in
// boxes of 64 columns, and rows on its N side.
#pragma once

#include "kernels/arch/lines.h"
#include "kernels/formats/weights.h"

namespace paddle_moe {

// A thread has accumulators in two adjacent boxes. On Hopper they are those of its consumer.
constexpr int kConsumerBoxes = 2;

// Where the `index`-th box of a matrix lies. Gate and up of the same columns are adjacent boxes.
struct WeightBox {
  int first_n;
  int half;
};

MOE_HOST_DEVICE WeightBox weight_box(bool gated, int index) {
  return gated ? WeightBox{(index >> 1) * kLine, index & 1} : WeightBox{index * kLine, 0};
}

}  // namespace paddle_moe
