// Weights as the user stores them.
#pragma once

#include "kernels/formats/weights.h"

namespace paddle_moe {

struct Unquantized {
  static constexpr int kBits = 16;  // in the tuned kernels; the other back ends also take float32
  static constexpr bool kQuantizesInput = false;
};

// The tuned kernels treat weights [E,N,K] as a format of their own.
struct Transposed : Unquantized {};

}  // namespace paddle_moe
