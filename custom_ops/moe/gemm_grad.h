// The gradients of one grouped GEMM z = x · w + bias, given dz.
#pragma once

#include "kernels/gemm/backward.h"
#include "kernels/gemm/bias_grad.h"
#include "moe/plan.h"

namespace paddle_moe {

// The order in which a weight's gradient takes a plan's experts, and one tile counter for it.
class ExpertOrder {
 public:
  ExpertOrder(const Device& device, const Segments& segments)
      : memory_(device.scratch((1 + segments.experts) * sizeof(Segment))) {
    device.launch(OrderParams{segments, experts(), tile_counter()});
  }

  int32_t* tile_counter() const { return static_cast<int32_t*>(memory_->ptr()); }
  Segment* experts() const { return static_cast<Segment*>(memory_->ptr()) + 1; }

 private:
  phi::Allocator::AllocationPtr memory_;
};

// See WeightGradParams. A dense GEMM has none.
struct WeightGradSchedule {
  const Segment* order = nullptr;
  int32_t* tile_counter = nullptr;
  bool starts_early = false;
};

// Writes dw, whose matrices are [sorted,gathered] if `sorted_first`, or the reverse.
inline void weight_gradient(const Device& device, Tensor& dw, const Tensor& sorted,
                            const RowsOf& gathered, const Segments& segments, bool sorted_first,
                            const WeightGradSchedule& schedule = {}) {
  WeightGradParams params{floats(sorted),   RowsOf{sorted}.width(), floats(gathered.matrix),
                          gathered.width(), gathered.row_tokens,    segments,
                          writable(dw),     sorted_first,           nullptr,
                          schedule.order,   schedule.tile_counter,  schedule.starts_early};
  const auto scratch = device.provide_scratch(&params);
  device.launch(params);
}

inline Tensor bias_gradient(const Device& device, const Tensor& bias, const RowsOf& dz,
                            const Segments& segments, const float* row_weights = nullptr) {
  Tensor dbias = device.empty(bias.shape(), bias.dtype());
  device.launch(BiasGradParams{floats(dz.matrix), dz.row_tokens, row_weights, segments,
                               writable(dbias), dz.width()});
  return dbias;
}

// Writes dz · wᵀ to dx. `trans_b` is the forward's. `source` is the launch before, if it made dz.
inline void input_gradient(const Device& device, Tensor& dx, const Tensor& dz, const Tensor& w,
                           bool trans_b, const Segments& segments, int32_t* tile_counter,
                           const GemmParams& source = {}) {
  if (segments.rows == 0) return;
  GemmParams params{floats(dz),
                    nullptr,
                    unquantized(floats(w), !trans_b),
                    {},
                    Activation{},
                    writable(dx),
                    segments,
                    tile_counter,
                    RowsOf{dz}.width(),
                    RowsOf{dx}.width()};
  params.follow(source);
  device.launch(params);
}

}  // namespace paddle_moe
