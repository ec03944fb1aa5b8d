// The gradients of attention with no mask but the causal one, from its output and log-sum-exp.
// As in the forward, each lane is a query.
#include "matrices.h"
#include "heads.h"

namespace sf {

constexpr i64 kKeys = 48;  // their weights and the gradients of those stay in the first-level cache

// A matrix as panels of its columns, one after another.
struct Panels {
  const i64 rows, columns, count = ceilDiv<i64>(columns, kPanel);
  const Panel memory{rows * count};
  SF_INLINE float* panel(i64 n) const { return memory.data + n * rows * kPanel; }
  SF_INLINE i64 width(i64 n) const { return min<i64>(kPanel, columns - n * kPanel); }
  SF_INLINE void clear() const { __builtin_memset(panel(0), 0, rows * count * kPanel * 4); }

  void read(Matrix source, i64 height) const {
    for (i64 n = 0; n < count; ++n) pack(source.from(0, n * kPanel), height, width(n), panel(n));
  }

  void write(Matrix target) const {
    for (i64 n = 0; n < count; ++n) {
      copy({panel(n), kPanel, 1}, rows, width(n), (float*)target.at(0, n * kPanel),
           target.row_stride);
    }
  }

  // Rows from `first` on += left @ right
  void add(i64 first, i64 height, Matrix left, const Panels& right, i64 depth) const {
    for (i64 n = 0; n < count; ++n) {
      const Strip own = Strip{panel(n)}.from(first);
      multiply(left, height, {right.panel(n)}, depth, own, own);
    }
  }
};

struct Head {
  Matrix query, key, value, gradient, output, logsumexp, of_query;
};

// What a thread works in. `of_key` and `of_value` add up over the queries of a group of heads.
struct Backward {
  const Attention& p;
  const Panels queries{kPanel, p.depth}, gradients{kPanel, p.value_depth};
  const Panels turned_queries{p.depth, kPanel}, turned_gradients{p.value_depth, kPanel};
  const Panels weights{max(kKeys, p.value_depth), kPanel}, of_scores{kKeys, kPanel};
  const Panels of_query{p.depth, kPanel}, of_key{p.keys, p.depth}, of_value{p.keys, p.value_depth};

  bool lacks_memory() const {
    const Panels* all[] = {&queries,   &gradients, &turned_queries, &turned_gradients, &weights,
                           &of_scores, &of_query,  &of_key,         &of_value};
    for (const Panels* each : all) {
      if (each->memory.memory.missing()) return true;
    }
    return false;
  }

  void differentiate(const Head& head, i64 first) const {
    const i64 count = min<i64>(kPanel, p.queries - first);
    const i64 seen = min(p.keys, first + count + p.diagonal);
    float *const weight = weights.panel(0), *const of_score = of_scores.panel(0);
    alignas(64) float zeros[kPanel] = {}, centre[kPanel] = {}, mean[kPanel] = {};
    queries.read(head.query.from(first, 0), count);
    gradients.read(head.gradient.from(first, 0), count);
    float *const query = turned_queries.panel(0), *const gradient = turned_gradients.panel(0);
    pack(head.query.from(first, 0).transposed(), p.depth, count, query);
    pack(head.gradient.from(first, 0).transposed(), p.value_depth, count, gradient);
    pack(head.output.from(first, 0).transposed(), p.value_depth, count, weight);
    for (i64 n = 0; n < p.value_depth; ++n) {
      SF_EACH_COLUMN mean[e] += weight[n * kPanel + e] * gradient[n * kPanel + e];
    }
    for (i64 n = 0; n < count; ++n) centre[n] = *head.logsumexp.at(first + n, 0);
    SF_EACH_COLUMN centre[e] = centre[e] == -infinity() ? 0 : centre[e];
    of_query.clear();
    for (i64 start = 0; start < seen; start += kKeys) {
      const i64 keys = min(kKeys, seen - start);
      const Matrix key = head.key.from(start, 0);
      multiply(key, keys, {query}, p.depth, {zeros, 0}, {weight});
      multiply(head.value.from(start, 0), keys, {gradient}, p.value_depth, {zeros, 0}, {of_score});
      for (i64 n = 0; n < keys; ++n) {
        const int blind = max<i64>(min<i64>(start + n - p.diagonal - first, kPanel), 0);
        SF_EACH_COLUMN {
          // Chosen before it is shifted, so that it is rounded as the forward's was.
          const float score = e < blind ? -infinity() : weight[n * kPanel + e] * p.scale;
          const float own = exp(score - centre[e]);
          const float change = own * (of_score[n * kPanel + e] - mean[e]) * p.scale;
          weight[n * kPanel + e] = own;
          of_score[n * kPanel + e] = e < blind ? 0 : change;
        }
      }
      of_value.add(start, keys, {weight, kPanel, 1}, gradients, count);
      of_key.add(start, keys, {of_score, kPanel, 1}, queries, count);
      of_query.add(0, p.depth, key.transposed(), of_scores, keys);
    }
    copy({of_query.panel(0), 1, kPanel}, count, p.depth, (float*)head.of_query.at(first, 0),
         head.of_query.row_stride);
  }
};

}  // namespace sf

// A task is one key head. `group` query heads in a row share it.
extern "C" int shardfuse_attention_backward(const i64* sizes, int threads, const float* query,
                                            const float* key, const float* value,
                                            const float* gradient, const float* output,
                                            const float* logsumexp, float* of_query, float* of_key,
                                            float* of_value, double scale, i64 group) {
  using namespace sf;
  const Attention p = {sizes, (float)scale};
  const auto work = [&](i64 first, i64 last, int, Slot*) {
    const Backward own = {p};
    if (own.lacks_memory()) return (int)kOutOfMemory;
    for (i64 task = first; task < last; ++task) {
      own.of_key.clear(), own.of_value.clear();
      for (i64 n = task * group; n < (task + 1) * group; ++n) {
        const Head head = {p.of_head(n, 0, query),    p.of_head(n, 1, key),
                           p.of_head(n, 2, value),    p.of_head(n, 3, gradient),
                           p.of_head(n, 4, output),   p.of_head(n, 5, logsumexp),
                           p.of_head(n, 6, of_query)};
        for (i64 start = 0; start < p.queries; start += kPanel) own.differentiate(head, start);
      }
      own.of_key.write(p.of_head(task * group, 7, of_key));
      own.of_value.write(p.of_head(task * group, 8, of_value));
    }
    return 0;
  };
  return run(p.heads() / group, 1, 0, threads, work);
}
