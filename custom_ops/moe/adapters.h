// GEMMs whose matrix may have an adapter. It adds a few K steps: [x, scale · x · a] · [w; b].
#pragma once

#include "moe/plan.h"
#include "moe/quantize.h"

namespace paddle_moe {

// scale · x · w, which is [rows,rank]. w is [E,K,rank], or [E,rank,K] if `transposed`.
inline Tensor project(const Device& device, const RowsOf& x, const Tensor& w, bool transposed,
                      float scale, const Segments& segments) {
  const int rank = last_size(w, transposed);
  const Tensor projected = device.empty({segments.rows, rank}, w.dtype());
  GemmParams gemm{floats(x.matrix), x.row_tokens, unquantized(floats(w), transposed)};
  gemm.out = writable(projected), gemm.segments = segments;
  gemm.shape_k = x.width(), gemm.shape_n = rank, gemm.scale = scale;
  if (segments.rows > 0) device.launch(ProjectionParams{gemm});
  return projected;
}

// What a GEMM on x needs of a matrix: its floats, and x's projection if it has an adapter. The
// backward's GEMMs are `transposed`, and there the adapter's two matrices change places.
class AdaptedMatrix {
 public:
  AdaptedMatrix(const Device& device, const ExpertMatrix& matrix, const RowsOf& x, bool transposed,
                const Segments& segments)
      : w_(as_floats(device, matrix, x.matrix.dtype(), segments)), transposed_(transposed) {
    const Adapter& adapter = matrix.adapter;
    if (!adapter.exists()) return;
    projected =
        project(device, x, transposed ? adapter.b : adapter.a, transposed, adapter.scale, segments);
    steps_ = {address(projected), address(transposed ? adapter.a : adapter.b), adapter.rank()};
  }

  GemmParams into(GemmParams gemm) const {
    gemm.w = unquantized(floats(w_), transposed_), gemm.adapter = steps_;
    return gemm;
  }

  Tensor projected;

 private:
  Tensor w_;
  bool transposed_;
  AdapterSteps steps_;
};

// Runs one of the forward's GEMMs on x. Returns x's projection.
inline Tensor run_adapted(const Device& device, const GemmParams& gemm, const ExpertMatrix& matrix,
                          const RowsOf& x) {
  const AdaptedMatrix adapted(device, matrix, x, false, gemm.segments);
  if (gemm.segments.rows > 0) device.launch(adapted.into(gemm));
  return adapted.projected;
}

}  // namespace paddle_moe
