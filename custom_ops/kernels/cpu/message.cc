#include "kernels/rows/message.h"

#include <algorithm>

namespace paddle_moe {

Status run(const PackParams& p, const Cpu& cpu) {
  const RowMap& map = p.copy.map;
  const int words = p.layout.trailer_words();
  for (int row = 0; row < map.rows; ++row)
    std::fill_n(p.layout.trailer(p.copy.rows, row), words, 0);
  for (int token = 0; token < map.tokens; ++token) {
    for (int k = 0; k < map.choices; ++k) {
      const int row = map.row(token, k);
      for (int i = 0; row >= 0 && i < words; ++i)
        p.layout.trailer(p.copy.rows, row)[i] = p.trailer_word(token, i);
    }
  }
  return run(p.copy, cpu);
}

Status run(const UnpackParams& p, const Cpu& cpu) {
  for (int row = 0; row < p.copy.map.tokens; ++row) {
    const uint32_t* trailer = p.layout.trailer(p.copy.x.data, row);
    for (int i = 0; i < p.layout.trailer_words(); ++i) p.record(row, i, trailer[i]);
  }
  return run(p.copy, cpu);
}

}  // namespace paddle_moe
