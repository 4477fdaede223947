// Paddle declares Tensor::stream() only under PADDLE_WITH_CUDA, which also makes its error header
// need cuBLAS's and cuDNN's. Only this file defines the macro, so that the ops build without
// those two libraries.
#define PADDLE_WITH_CUDA
#include "paddle/phi/api/include/tensor.h"

namespace paddle_moe {

void* stream_of(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace paddle_moe
