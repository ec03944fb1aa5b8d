// The one user of OpenMP. With it, each kernel would take half as long again to compile.
#include "cpu.h"

extern "C" int shardfuse_threads(i64 tasks, int stages, i64 slots, int threads, sf::Work work,
                                 const void* context) {
  const sf::Scratch<sf::Slot> partials(slots);
  int failed = partials.missing() ? sf::kOutOfMemory : 0;
  for (int stage = 0; stage < stages && !(failed & sf::kOutOfMemory); ++stage) {
    if (threads == 1) {
      failed |= work(context, 0, tasks, stage, partials.data);
      continue;
    }
#pragma omp parallel for num_threads(threads) schedule(static, 1) reduction(| : failed)
    for (int worker = 0; worker < threads; ++worker) {
      const auto first = tasks * worker / threads, last = tasks * (worker + 1) / threads;
      failed |= work(context, first, last, stage, partials.data);
    }
  }
  return failed;
}
