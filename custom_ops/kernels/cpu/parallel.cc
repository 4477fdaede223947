#include "kernels/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>
#include <exception>
#include <thread>

#include "kernels/common/arithmetic.h"

namespace paddle_moe::cpu {
namespace {

// OpenMP keeps a team of workers for each calling thread. A fork does not copy them, and the child
// would wait for them forever. Ending them before the fork deadlocks with Paddle's BLAS. New
// threads in the child corrupt its heap: Paddle's allocator still points at the lost workers'
// counters, and writes to them when a thread ends. So the child works alone.
thread_local bool has_team = false;
thread_local bool lost_team = false;

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { lost_team = has_team; });
}

// Importing Paddle sets OMP_NUM_THREADS to 1 if it is unset, so the variable itself tells nothing.
// OpenMP is loaded with Paddle, just before that, and has read the user's value. We ask it from a
// new thread, because Paddle may have lowered this thread's count.
int default_threads() {
  int allowed = 1;
  std::thread([&] { allowed = omp_get_max_threads(); }).join();
  return lesser(allowed, omp_get_num_procs());
}

}  // namespace

Status parallel_for(int64_t size, int grain, const std::function<void(int64_t, int64_t)>& body) {
  static const int by_default = default_threads();
  long threads = by_default;
  if (const char* setting = std::getenv("PADDLE_MOE_THREADS"); setting && *setting) {
    char* rest;
    threads = std::strtol(setting, &rest, 10);
    if (*rest || threads < 1 || threads > 1024) {
      return {std::string("PADDLE_MOE_THREADS must be a number from 1 to 1024, got ") + setting};
    }
  }
  const bool in_team = threads > 1 && size > grain && !lost_team;
  has_team |= in_team;
  Status status;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (in_team)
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
