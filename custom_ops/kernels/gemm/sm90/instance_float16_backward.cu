#include "kernels/gemm/sm90/training.cuh"

namespace paddle_moe::sm90 {

template Status launch_training_gemm<half, true>(const TrainingParams&, int, const Gpu&);

}  // namespace paddle_moe::sm90
