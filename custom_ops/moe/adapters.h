// GEMMs whose matrix may have an adapter. It adds a few K steps: [x, scale · x · a] · [w; b].
//
// The backward's GEMMs are `transposed`, and there the adapter's two matrices change places.
#pragma once

#include "moe/plan.h"
#include "moe/quantize.h"

namespace paddle_moe {

// scale · x · a, ready to launch.
struct Projection {
  Projection() = default;

  // It is empty if there is no adapter.
  Projection(const Device& device, const Adapter& adapter, const RowsOf& x, bool transposed,
             const Segments& segments) {
    if (!adapter.exists()) return;
    rows = device.empty({segments.rows, adapter.rank()}, x.matrix.dtype());
    const Weights w = unquantized(floats(transposed ? adapter.b : adapter.a), transposed);
    gemm = {floats(x.matrix), x.row_tokens, w};
    gemm.out = writable(rows), gemm.segments = segments, gemm.scale = adapter.scale;
    gemm.shape_k = x.width(), gemm.shape_n = adapter.rank();
  }

  Tensor run(const Device& device) const {
    if (gemm.segments.rows > 0) device.launch(ProjectionParams{gemm});
    return rows;
  }

  Tensor rows;  // [rows,rank]
  GemmParams gemm;
};

// Gives `gemm` the matrix as floats, and the steps of its adapter. The result holds those floats.
[[nodiscard]] inline Tensor set_matrix(const Device& device, GemmParams* gemm,
                                       const ExpertMatrix& matrix, DataType dtype,
                                       const Tensor& projected, bool transposed) {
  const Tensor w = as_floats(device, matrix, dtype, gemm->segments);
  gemm->w = unquantized(floats(w), transposed);
  if (const Adapter& adapter = matrix.adapter; adapter.exists())
    gemm->adapter = {address(projected), address(transposed ? adapter.a : adapter.b),
                     adapter.rank()};
  return w;
}

// Runs one of the forward's GEMMs on x. Returns x's projection.
inline Tensor run_adapted(const Device& device, GemmParams gemm, const ExpertMatrix& matrix,
                          const RowsOf& x) {
  const Tensor projected = Projection(device, matrix.adapter, x, false, gemm.segments).run(device);
  const Tensor w = set_matrix(device, &gemm, matrix, x.matrix.dtype(), projected, false);
  if (gemm.segments.rows > 0) device.launch(gemm);
  return projected;
}

}  // namespace paddle_moe
