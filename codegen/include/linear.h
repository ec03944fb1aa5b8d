// result = rows @ weight^T + bias. An element's bits do not depend on the number of threads.
#include "matrices.h"

namespace sf {

constexpr i64 kDepth = 1024;   // a panel of this many rows stays in the second-level cache
constexpr i64 kHeight = 1024;  // and this many rows of the left operand in the third
constexpr i64 kFewRows = 12;   // up to here, packing the weight takes longer than it saves
constexpr i64 kStreams = 8;    // rows of an unpacked weight that the processor can fetch at once

struct Linear {
  Matrix rows, weight;
  const float* bias;
  float* result;
  i64 count, width, depth;
};

// Keeps the compiler from reading it again for each use.
SF_INLINE Vector loaded(const float* address) {
  Vector value = *(const Vector*)address;
#ifdef __AVX512F__
  asm("" : "+v"(value));
#endif
  return value;
}

// Adds the terms past the last whole vector, and the bias.
SF_OUTLINE void finish_dots(const Linear& p, i64 first_row, int rows, i64 first_column, int columns,
                            const float* totals) {
  for (i64 row = first_row; row < first_row + rows; ++row) {
    for (i64 column = first_column; column < first_column + columns; ++column) {
      float total = *totals++;
      for (i64 k = p.depth / kLanes * kLanes; k < p.depth; ++k) {
        total = multiply_add(*p.rows.at(row, k), *p.weight.at(column, k), total);
      }
      p.result[row * p.width + column] = p.bias ? total + p.bias[column] : total;
    }
  }
}

// Rows x Columns results, each summed along its two operands' memory.
template <int Rows, int Columns> SF_OUTLINE void dots(const Linear& p, i64 row, i64 column) {
  const Matrix left = p.rows.from(row, 0), right = p.weight.from(column, 0);
  Vector sums[Rows * Columns] = {};
  for (i64 k = 0, whole = p.depth / kLanes * kLanes; k < whole; k += kLanes) {
    Vector weights[Columns];
    SF_UNROLL for (int n = 0; n < Columns; ++n) {
      weights[n] = loaded(right.at(n, 0) + k);
      prefetch<1>(right.data, (n + 2 * Columns) * right.row_stride + k);
    }
    SF_UNROLL for (int m = 0; m < Rows; ++m) {
      const Vector own = loaded(left.at(m, 0) + k);
      SF_UNROLL for (int n = 0; n < Columns; ++n) sums[m * Columns + n] += own * weights[n];
    }
  }
  // Each round adds neighbouring lanes of two vectors, so four leave one sum in each lane.
  Vector level[2 * kLanes] = {};
  SF_UNROLL for (int n = 0; n < Rows * Columns; ++n) level[n] = sums[n];
  SF_UNROLL for (int count = kLanes; count > 1; count /= 2) {
    SF_UNROLL for (int n = 0; n < count; ++n) {
      const Vector a = level[2 * n], b = level[2 * n + 1];
      level[n] = SF_SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30) +
                 SF_SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    }
  }
  const Vector totals[2] = {level[0], level[1]};
  finish_dots(p, row, Rows, column, Columns, (const float*)totals);
}

template <int Columns> SF_INLINE void dot_columns(const Linear& p, i64 column) {
  i64 row = 0;
  for (; row + 8 <= p.count; row += 8) dots<8, Columns>(p, row, column);
  for (; row + 2 <= p.count; row += 2) dots<2, Columns>(p, row, column);
  if (row < p.count) dots<1, Columns>(p, row, column);
}

SF_INLINE void by_dots(const Linear& p, i64 column, i64 end) {
  for (; column + 3 <= end; column += 3) dot_columns<3>(p, column);
  for (; column < end; ++column) dot_columns<1>(p, column);
}

// With `in_place`, whole panels of the weight are read where they lie.
SF_OUTLINE int by_panels(const Linear& p, i64 first, i64 end, bool in_place) {
  const i64 depth = in_place ? kStreams : ceilDiv(p.depth, ceilDiv(p.depth, kDepth));
  const Panel panel(depth), narrow(end % kPanel ? p.count : 0);
  if (panel.memory.missing() || narrow.memory.missing()) return kOutOfMemory;
  alignas(64) float bias[kPanel] = {};
  for (i64 k = 0; k < p.depth; k += depth) {
    for (i64 column = first; column < end; column += kPanel) {
      const i64 columns = min<i64>(kPanel, end - column), steps = min(depth, p.depth - k);
      const Matrix source = p.weight.from(column, k).transposed();
      const bool is_whole = columns == kPanel;
      const Strip target = is_whole ? Strip{p.result + column, p.width} : Strip{narrow.data};
      Strip right = {source.data, source.row_stride};
      if (!in_place || !is_whole) pack(source, steps, columns, panel.data), right = {panel.data};
      if (p.bias && k == 0) SF_MEMCPY(bias, p.bias + column, columns * sizeof(float));
      multiply(p.rows.from(0, k), p.count, right, steps, k ? target : Strip{bias, 0}, target);
    }
  }
  const i64 rest = end % kPanel;
  if (rest) copy({narrow.data, kPanel, 1}, p.count, rest, p.result + end - rest, p.width);
  return 0;
}

}  // namespace sf

// sizes: rows, columns and depth, none of them 0; the two strides of the rows; those of the weight.
extern "C" int shardfuse_linear(const i64* sizes, int threads, const float* rows,
                                const float* weight, const float* bias, float* result) {
  using namespace sf;
  const i64 count = sizes[0], width = sizes[1], panels = ceilDiv<i64>(width, kPanel);
  const Matrix left = {rows, sizes[3], sizes[4]}, right = {weight, sizes[5], sizes[6]};
  const i64 blocks = max(ceilDiv(count, kHeight), ceilDiv<i64>(threads, panels));
  const i64 height = ceilDiv(count, blocks);
  const bool is_few = count <= kFewRows;
  // A task is one panel of one block of rows.
  const auto work = [&](i64 task, i64 last, int, Slot*) {
    int failed = 0;
    while (task < last) {
      const i64 row = task / panels * height, first = task % panels;
      const i64 taken = min(panels - first, last - task);
      const i64 end = min((first + taken) * kPanel, width);
      const Linear p = {left.from(row, 0), right, bias, result + row * width,
                        min(height, count - row), width, sizes[2]};
      if (is_few && left.column_stride == 1 && right.column_stride == 1) {
        by_dots(p, first * kPanel, end);
      } else {
        failed |= by_panels(p, first * kPanel, end, is_few && right.row_stride == 1);
      }
      task += taken;
    }
    return failed;
  };
  return run(ceilDiv(count, height) * panels, 1, 0, threads, work);
}
