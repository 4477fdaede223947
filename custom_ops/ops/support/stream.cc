// Paddle declares Tensor::stream() only under PADDLE_WITH_CUDA, which also makes its error header
// need cuBLAS's and cuDNN's. Defining it in this file alone lets a bare CUDA compiler build the
// ops.
#define PADDLE_WITH_CUDA
#include "paddle/phi/api/include/tensor.h"

namespace paddle_moe {

void* stream_of(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace paddle_moe
