// The CPU computes in float32: these move rows between it and the stored dtype.
#pragma once

#include "kernels/common/dtype.h"

namespace paddle_moe::cpu {

void read(Floats source, int64_t offset, int64_t size, float* target);

// Rounds to nearest, ties to even. FP8 saturates, as on the GPU.
void write(const float* source, int64_t size, MutableFloats target, int64_t offset);

}  // namespace paddle_moe::cpu
