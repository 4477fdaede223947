// Paddle holds its BLAS to one thread, so the CPU kernels bring their own.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/common/target.h"

namespace paddle_moe::cpu {

// Calls body(begin, end) over [0, size) in runs of `grain`, on PADDLE_MOE_THREADS threads. The
// default is every core that the process may use, but at most OMP_NUM_THREADS. An exception in
// `body` becomes the status.
Status parallel_for(int64_t size, int grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace paddle_moe::cpu
