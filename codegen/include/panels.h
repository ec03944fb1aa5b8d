// result = rows @ weight^T + bias, for many rows, a panel of the weight at a time.
#include "matrices.h"

namespace sf {

constexpr i64 kDepth = 512;    // a panel of this many rows stays in the second-level cache
constexpr i64 kHeight = 1024;  // and this many rows of the left operand in the third
constexpr i64 kCopiedBytes = 8 << 20;  // or fewer, if a copy of them would be larger than this

template <class T, class Result = float> struct Linear {
  MatrixOf<T> rows, weight;
  const T* bias;
  Result* result;
  i64 count, width, depth;
};

SF_INLINE float widened(float x) { return x; }
SF_INLINE float widened(bfloat_bits x) { return from_bfloat(x); }
SF_INLINE void store(float sum, float* target) { *target = sum; }
SF_INLINE void store(float sum, bfloat_bits* target) { *target = to_bfloat(sum); }

// Asks for a block a little at a time, so that it arrives while the one before it is multiplied.
template <class T> struct Lookahead {
  const T* run;
  i64 runs, stride, length;
  Lookahead(MatrixOf<T> block, i64 rows, i64 columns) : run(block.data) {
    const bool by_rows = block.column_stride == 1;
    runs = by_rows ? rows : block.row_stride == 1 ? columns : 0;
    stride = by_rows ? block.row_stride : block.column_stride, length = by_rows ? columns : rows;
  }
  SF_INLINE void fetch(i64 count) {
    for (; count && runs; --count, --runs, run += stride) {
      for (i64 at = 0; at < length; at += 64 / sizeof(T)) prefetch<1>(run, at);
    }
  }
};

template <class T> SF_INLINE bool lies_along_depth(MatrixOf<T> rows, i64 depth) {
  return rows.column_stride == 1 && (sizeof(T) == 4 || (rows.row_stride | depth) % 2 == 0);
}

template <class T, class Result>
SF_OUTLINE int by_panels(const Linear<T, Result>& p, i64 first, i64 end) {
  constexpr i64 each = 4 / sizeof(T);  // elements in a float
  const i64 floats = ceilDiv(p.depth, each);
  const i64 depth = each * ceilDiv<i64>(ceilDiv(floats, ceilDiv(floats, kDepth)), kLanes) * kLanes;
  const bool is_copied = !lies_along_depth(p.rows, p.depth);
  const i64 padded = ceilDiv<i64>(floats, kLanes) * kLanes + kLanes;  // so that rows share no set
  const Panel panel(depth / each), sums(p.count);
  const Panel copied(is_copied ? ceilDiv<i64>(p.count * padded, kPanel) : 0);
  if (panel.memory.missing() || sums.memory.missing() || copied.memory.missing()) {
    return kOutOfMemory;
  }
  Matrix left = {(const float*)p.rows.data, p.rows.row_stride / each, 1};
  if (is_copied) left = {copied.data, padded, 1};
  for (i64 k = 0; is_copied && k < p.depth; k += depth) {
    for (i64 row = 0; row < p.count; row += kPanel) {
      const i64 rows = min<i64>(kPanel, p.count - row), steps = min(depth, p.depth - k);
      pack(p.rows.from(row, k).transposed(), steps, rows, panel.data);
      float* const target = (float*)left.at(row, k / each);
      copy({panel.data, 1, kPanel}, rows, ceilDiv(steps, each), target, padded);
    }
  }
  const auto block = [&](i64 column, i64 k) { return p.weight.from(column, k).transposed(); };
  alignas(64) float bias[kPanel] = {};
  for (i64 column = first; column < end; column += kPanel) {
    const i64 columns = min<i64>(kPanel, end - column);
    const bool is_direct = sizeof(Result) == 4 && columns == kPanel;
    const Strip target = is_direct ? Strip{(float*)p.result + column, p.width} : Strip{sums.data};
    for (i64 e = 0; p.bias && e < columns; ++e) bias[e] = widened(p.bias[column + e]);
    for (i64 k = 0; k < p.depth; k += depth) {
      const i64 steps = min(depth, p.depth - k);
      pack(block(column, k), steps, columns, panel.data);
      const bool is_last = k + depth >= p.depth;
      const i64 next_column = is_last ? column + kPanel : column, next_k = is_last ? 0 : k + depth;
      Lookahead<T> next(block(next_column, next_k), next_column < end ? depth : 0, kPanel);
      const i64 share = ceilDiv(next.runs * kRows, p.count);
      const Strip start = k ? target : Strip{bias, 0};
      for (i64 row = 0; row < p.count; row += kRows) {
        const i64 rows = min<i64>(kRows, p.count - row);
        next.fetch(share);
        multiply<each == 2>(left.from(row, k / each), rows, {panel.data}, ceilDiv(steps, each),
                            start.from(row), target.from(row));
        for (i64 n = row; is_last && !is_direct && n < row + rows; ++n) {
          Result* const out = p.result + n * p.width + column;
#pragma omp simd
          for (i64 e = 0; e < columns; ++e) store(sums.data[n * kPanel + e], out + e);
        }
      }
    }
  }
  return 0;
}

// sizes: rows, columns and depth, none of them 0; the two strides of the rows; those of the weight.
// A task is one panel of one block of rows. An element's bits do not depend on the threads.
template <class T, class Result, class Multiply>
SF_INLINE int in_tasks(const i64* sizes, int threads, const T* rows, const T* weight, const T* bias,
                       Result* result, Multiply multiply) {
  const i64 count = sizes[0], width = sizes[1], depth = sizes[2];
  const MatrixOf<T> left = {rows, sizes[3], sizes[4]}, right = {weight, sizes[5], sizes[6]};
  const i64 fitting = max<i64>(kCopiedBytes / (depth * sizeof(T)), 2 * kPanel);
  const i64 tallest = lies_along_depth(left, depth) ? kHeight : min(kHeight, fitting);
  const i64 panels = ceilDiv<i64>(width, kPanel);
  const i64 height = ceilDiv(count, max(ceilDiv(count, tallest), ceilDiv<i64>(threads, panels)));
  const auto work = [&](i64 task, i64 last, int, Slot*) {
    int failed = 0;
    while (task < last) {
      const i64 row = task / panels * height, first = task % panels;
      const i64 taken = min(panels - first, last - task);
      const Linear<T, Result> p = {left.from(row, 0),        right, bias, result + row * width,
                                   min(height, count - row), width, depth};
      failed |= multiply(p, first * kPanel, min((first + taken) * kPanel, width));
      task += taken;
    }
    return failed;
  };
  return run(ceilDiv(count, height) * panels, 1, 0, threads, work);
}

}  // namespace sf
