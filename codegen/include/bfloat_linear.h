// result = rows @ weight^T + bias, of bfloat16s, summed in float32.
#include "panels.h"

// sizes: those of `in_tasks`; then whether the result stays in float32.
extern "C" int shardfuse_bfloat_linear(const i64* sizes, int threads, const bfloat_bits* rows,
                                       const bfloat_bits* weight, const bfloat_bits* bias,
                                       void* result) {
  const auto into = [&](auto* target) {
    const auto multiply = [](const auto& p, i64 from, i64 to) { return by_panels(p, from, to); };
    return sf::in_tasks(sizes, threads, rows, weight, bias, target, multiply);
  };
  return sizes[7] ? into((float*)result) : into((bfloat_bits*)result);
}
