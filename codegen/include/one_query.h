// Attention for one query in each head, as when a token is decoded. Lanes run along the depth.
#include "matrices.h"
#include "heads.h"

namespace sf {

template <class T, float (*Widen)(T), T (*Narrow)(float)>
int attend(const Attention& p, int threads, const T* query, const T* key, const T* value,
           T* output) {
  const i64 seen = min(p.keys, 1 + p.diagonal);
  const auto work = [&](i64 first, i64 last, int, Slot*) {
    const Scratch<float> scratch(seen + p.depth + p.value_depth);
    if (scratch.missing()) return (int)kOutOfMemory;
    float *const scores = scratch.data, *const own = scores + seen, *const mixed = own + p.depth;
    for (i64 head = first; head < last; ++head) {
      const MatrixOf<T> keys = p.of_head(head, 1, key), values = p.of_head(head, 2, value);
      const T* const given = p.of_head(head, 0, query).data;
      for (i64 e = 0; e < p.depth; ++e) own[e] = Widen(given[e]);
      float peak = -infinity(), total = 0;
      for (i64 n = 0; n < seen; ++n) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (i64 e = 0; e < p.depth; ++e) dot += own[e] * Widen(keys.at(n, 0)[e]);
        scores[n] = dot * p.scale;
        peak = max(scores[n], peak);  // a NaN is lost here, and kept by the sum
      }
      const float centre = peak == -infinity() ? 0 : peak;
#pragma omp simd reduction(+ : total)
      for (i64 n = 0; n < seen; ++n) total += scores[n] = exp(scores[n] - centre);
      for (i64 e = 0; e < p.value_depth; ++e) mixed[e] = 0;
      for (i64 n = 0; n < seen; ++n) {
#pragma omp simd
        for (i64 e = 0; e < p.value_depth; ++e) mixed[e] += scores[n] * Widen(values.at(n, 0)[e]);
      }
      T* const target = (T*)p.of_head(head, 3, output).data;
      for (i64 e = 0; e < p.value_depth; ++e) target[e] = Narrow(total == 0 ? 0 : mixed[e] / total);
    }
    return 0;
  };
  return run(p.heads(), 1, 0, threads, work);
}

inline float same(float x) { return x; }

}  // namespace sf

// `type` is 0 for float32, 1 for bfloat16 and 2 for float16. Every last axis lies along memory.
extern "C" int shardfuse_one_query(const i64* sizes, int threads, const void* query,
                                   const void* key, const void* value, void* output, double scale,
                                   i64 type) {
  using namespace sf;
  const Attention p = {sizes, (float)scale};
  if (type == 0) {
    return attend<float, same, same>(p, threads, (float*)query, (float*)key, (float*)value,
                                     (float*)output);
  }
  const auto halves = type == 1 ? attend<bfloat_bits, from_bfloat, to_bfloat>
                                : attend<half_bits, from_half, to_half>;
  return halves(p, threads, (half_bits*)query, (half_bits*)key, (half_bits*)value,
                (half_bits*)output);
}
