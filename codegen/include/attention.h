// Attention with no mask but the causal one. Each lane is a query, so no sum crosses lanes.
#include "matrices.h"
#include "heads.h"

namespace sf {

constexpr i64 kKeys = 96;  // scores of this many keys stay in the first-level cache

SF_INLINE void attend(const Attention& p, i64 first, Matrix query, Matrix key, Matrix value,
                      float* scratch, float* output, i64 output_stride, float* logsumexp) {
  const i64 count = min<i64>(kPanel, p.queries - first);
  const i64 seen = min(p.keys, first + count + p.diagonal);
  float* const queries = scratch;
  float* const scores = queries + p.depth * kPanel;
  float* const mixed = scores + kKeys * kPanel;
  alignas(64) float zeros[kPanel] = {}, peak[kPanel], total[kPanel] = {}, centre[kPanel] = {};
  pack(query.from(first, 0).transposed(), p.depth, count, queries);
  __builtin_memset(mixed, 0, p.value_depth * kPanel * sizeof(float));
  SF_EACH_COLUMN peak[e] = -infinity();
  for (i64 start = 0; start < seen; start += kKeys) {
    const i64 keys = min(kKeys, seen - start);
    alignas(64) float highest[kPanel], shrink[kPanel], sum[kPanel] = {};
    multiply(key.from(start, 0), keys, {queries}, p.depth, {zeros, 0}, {scores});
    SF_EACH_COLUMN highest[e] = peak[e];
    for (i64 n = 0; n < keys; ++n) {
      const int blind = max<i64>(min<i64>(start + n - p.diagonal - first, kPanel), 0);
      SF_EACH_COLUMN {
        const float scaled = scores[n * kPanel + e] * p.scale;
        const float score = e < blind ? -infinity() : scaled;
        scores[n * kPanel + e] = score;
        highest[e] = max(score, highest[e]);  // a NaN is lost here, and kept by the sum
      }
    }
    SF_EACH_COLUMN {
      centre[e] = highest[e] == -infinity() ? 0 : highest[e];
      shrink[e] = exp(peak[e] - centre[e]);
      peak[e] = highest[e];
    }
    for (i64 n = 0; n < keys; ++n) {
      SF_EACH_COLUMN sum[e] += scores[n * kPanel + e] = exp(scores[n * kPanel + e] - centre[e]);
    }
    SF_EACH_COLUMN total[e] = total[e] * shrink[e] + sum[e];
    for (i64 n = 0; n < p.value_depth; ++n) SF_EACH_COLUMN mixed[n * kPanel + e] *= shrink[e];
    multiply(value.from(start, 0).transposed(), p.value_depth, {scores}, keys, {mixed}, {mixed});
  }
  for (i64 n = 0; n < count; ++n) logsumexp[first + n] = log(total[n]) + centre[n];
  SF_EACH_COLUMN total[e] = total[e] == 0 ? 0 : 1 / total[e];  // a query that sees no key gives 0
  for (i64 n = 0; n < p.value_depth; ++n) SF_EACH_COLUMN mixed[n * kPanel + e] *= total[e];
  copy({mixed, 1, kPanel}, count, p.value_depth, output + first * output_stride, output_stride);
}

}  // namespace sf

extern "C" int shardfuse_attention(const i64* sizes, int threads, const float* query,
                                   const float* key, const float* value, float* output,
                                   float* logsumexp, double scale) {
  using namespace sf;
  const Attention p = {sizes, (float)scale};
  const i64 blocks = ceilDiv<i64>(p.queries, kPanel);
  const auto work = [&](i64 first, i64 last, int, Slot*) {
    const Panel scratch(p.depth + kKeys + p.value_depth);
    if (scratch.memory.missing()) return (int)kOutOfMemory;
    for (i64 task = first; task < last; ++task) {
      const i64 head = task / blocks;
      const Matrix target = p.of_head(head, 3, output);
      attend(p, task % blocks * kPanel, p.of_head(head, 0, query), p.of_head(head, 1, key),
             p.of_head(head, 2, value), scratch.data, (float*)target.data, target.row_stride,
             logsumexp + head * p.queries);
    }
    return 0;
  };
  return run(p.heads() * blocks, 1, 0, threads, work);
}
