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

// Where a weight's gradient goes.
struct Destination {
  Tensor tensor;
  bool adds = false;
};

inline Destination destination(const Device& device, const Tensor& weight, const Request& request) {
  return {request.main_grad ? *request.main_grad : device.empty_like(weight), request.adds};
}

// dw's matrices are [sorted,gathered] if `sorted_first`, or the reverse.
inline WeightGradParams weight_gradient_gemm(const Destination& dw, const Tensor& sorted,
                                             const RowsOf& gathered, const Segments& segments,
                                             bool sorted_first,
                                             const WeightGradSchedule& schedule) {
  WeightGradParams params{floats(sorted),      RowsOf{sorted}.width(), floats(gathered.matrix),
                          gathered.width(),    gathered.row_tokens,    segments,
                          writable(dw.tensor), sorted_first,           nullptr,
                          schedule.order,      schedule.tile_counter,  schedule.starts_early};
  params.adds = dw.adds;
  return params;
}

// Runs that, and returns dw.
inline Tensor weight_gradient(const Device& device, const Destination& dw, const Tensor& sorted,
                              const RowsOf& gathered, const Segments& segments, bool sorted_first,
                              const WeightGradSchedule& schedule = {}) {
  WeightGradParams params =
      weight_gradient_gemm(dw, sorted, gathered, segments, sorted_first, schedule);
  const auto scratch = device.provide_scratch(&params);
  device.launch(params);
  return dw.tensor;
}

inline Tensor bias_gradient(const Device& device, const Tensor& bias, const RowsOf& dz,
                            const Segments& segments, const float* row_weights = nullptr) {
  Tensor dbias = device.empty(bias.shape(), bias.dtype());
  device.launch(BiasGradParams{floats(dz.matrix), dz.row_tokens, row_weights, segments,
                               writable(dbias), dz.width()});
  return dbias;
}

// dx = dz · wᵀ, where the caller still has to add w.
inline GemmParams input_gradient_gemm(const Tensor& dx, const Tensor& dz, const Segments& segments,
                                      int32_t* tile_counter) {
  GemmParams gemm{floats(dz)};
  gemm.out = writable(dx), gemm.segments = segments, gemm.tile_counter = tile_counter;
  gemm.shape_k = RowsOf{dz}.width(), gemm.shape_n = RowsOf{dx}.width();
  return gemm;
}

// Writes dz · wᵀ to dx. `trans_b` is the forward's.
inline void input_gradient(const Device& device, Tensor& dx, const Tensor& dz, const Tensor& w,
                           bool trans_b, const Segments& segments, int32_t* tile_counter) {
  GemmParams gemm = input_gradient_gemm(dx, dz, segments, tile_counter);
  gemm.w = unquantized(floats(w), !trans_b);
  if (segments.rows > 0) device.launch(gemm);
}

}  // namespace paddle_moe
