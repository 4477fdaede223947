#include "kernels/formats/conversions.h"

#include "kernels/cpu/parallel.h"

namespace paddle_moe {

template <class Step>
Status run(const Conversion<Step>& conversion, const Cpu&) {
  return cpu::parallel_for(conversion.step.items(), 2048, [&](int64_t begin, int64_t end) {
    const Step step = conversion.step;  // a copy, which stores of bytes cannot alias
    for (int64_t i = begin; i < end; ++i) step(i);
  });
}

MOE_INSTANTIATE_CONVERSIONS(Cpu);

}  // namespace paddle_moe
