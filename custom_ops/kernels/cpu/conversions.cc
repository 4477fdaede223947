#include "kernels/cpu/parallel.h"
#include "kernels/formats/conversion_steps.h"

namespace paddle_moe {
namespace {

const auto for_each = [](const auto& given, int64_t count) {
  return cpu::parallel_for(count, 2048, [&](int64_t begin, int64_t end) {
    const auto step = given;  // Stores of bytes cannot alias a copy, so it stays in registers.
    for (int64_t i = begin; i < end; ++i) step(i);
  });
};

}  // namespace

Status run(const ConversionParams& p, const Cpu&) { return conversion::convert(p, for_each); }
Status run(const TrimRowsParams& p, const Cpu&) { return for_each(p, p.count()); }

}  // namespace paddle_moe
