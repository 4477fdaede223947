#include "kernels/cpu/parallel.h"

#include <omp.h>

#include <cstdlib>
#include <exception>

#include "kernels/common/arithmetic.h"

namespace paddle_moe::cpu {

Status parallel_for(int64_t size, int grain, const std::function<void(int64_t, int64_t)>& body) {
  static const int cores = omp_get_num_procs();
  long threads = cores;
  if (const char* setting = std::getenv("PADDLE_MOE_THREADS"); setting && *setting) {
    char* rest;
    threads = std::strtol(setting, &rest, 10);
    if (*rest || threads < 1 || threads > 1024) {
      return {std::string("PADDLE_MOE_THREADS must be a number from 1 to 1024, got ") + setting};
    }
  }
  Status status;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (size > grain)
  for (int64_t begin = 0; begin < size; begin += grain) {
    try {
      body(begin, lesser(begin + grain, size));
    } catch (const std::exception& error) {
#pragma omp critical
      status = {error.what()};
    }
  }
  return status;
}

}  // namespace paddle_moe::cpu
