// A thread takes a band of one expert's matrix, and adds up its rows' products a run at a time.
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/gemm/backward.h"

namespace paddle_moe {
namespace {

constexpr int kBand = 512;
constexpr int kRunRows = 1024;

struct Operand {
  Floats matrix;
  int64_t width;
  const int32_t* row_tokens;

  void read(int64_t row, int64_t first, int64_t size, float* target) const {
    cpu::read(matrix, (row_tokens ? row_tokens[row] : row) * width + first, size, target);
  }
};

}  // namespace

Status run(const WeightGradParams& p, const Cpu& cpu) {
  Operand left{p.gathered, p.gathered_width, p.row_tokens}, right{p.sorted, p.sorted_width};
  if (p.sorted_first) std::swap(left, right);
  const int64_t bands = ceil_div(left.width, kBand);
  return cpu::parallel_for(p.segments.experts * bands, 1, [&](int64_t index, int64_t) {
    const int64_t expert = index / bands, first = index % bands * kBand;
    const int64_t band = lesser<int64_t>(kBand, left.width - first);
    const int64_t start = p.segments.start(expert), count = p.segments.count(expert);
    const int64_t longest = lesser<int64_t>(count, kRunRows);
    std::vector<float> acc(band * right.width), more(count > kRunRows ? acc.size() : 0);
    std::vector<float> line(band), a(band * longest), b(longest * right.width);
    for (int64_t done = 0; done < count; done += kRunRows) {
      const int64_t rows = lesser<int64_t>(kRunRows, count - done);
      for (int64_t i = 0; i < rows; ++i) {
        left.read(start + done + i, first, band, line.data());
        for (int64_t j = 0; j < band; ++j) a[j * rows + i] = line[j];
        right.read(start + done + i, 0, right.width, &b[i * right.width]);
      }
      cpu.matmul(a.data(), b.data(), (done ? more : acc).data(), band, right.width, rows, false);
      for (size_t i = 0; done && i < acc.size(); ++i) acc[i] += more[i];
    }
    const int64_t at = expert * p.matrix_size() + first * right.width;
    for (size_t i = 0; p.adds && i < acc.size(); ++i)
      acc[i] += static_cast<float*>(p.out.data)[at + i];
    cpu::write(acc.data(), acc.size(), p.out, at);
  });
}

}  // namespace paddle_moe
