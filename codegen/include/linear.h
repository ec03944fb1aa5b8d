// result = rows @ weight^T + bias, in float32.
#include "panels.h"

namespace sf {

constexpr i64 kFewRows = 12;   // up to here, packing the weight takes longer than it saves
constexpr i64 kStreams = 8;    // rows of an unpacked weight that the processor can fetch at once
constexpr i64 kFloatsAhead = 256;

// Keeps the compiler from reading it again for each use.
SF_INLINE Vector loaded(const float* address) {
  Vector value = *(const Vector*)address;
#ifdef __AVX512F__
  asm("" : "+v"(value));
#endif
  return value;
}

// Adds the terms past the last whole vector, and the bias.
SF_OUTLINE void finish_dots(const Linear<float>& p, i64 first_row, int rows, i64 first_column,
                            int columns, i64 apart, const float* totals) {
  for (i64 row = first_row; row < first_row + rows; ++row) {
    for (i64 column = first_column; column < first_column + columns * apart; column += apart) {
      float total = *totals++;
      for (i64 k = p.depth / kLanes * kLanes; k < p.depth; ++k) {
        total = multiply_add(*p.rows.at(row, k), *p.weight.at(column, k), total);
      }
      p.result[row * p.width + column] = p.bias ? total + p.bias[column] : total;
    }
  }
}

// Rows x Columns results, each summed along its two operands' memory.
template <int Rows, int Columns>
SF_OUTLINE void dots(const Linear<float>& p, i64 row, i64 column, i64 apart) {
  const Matrix left = p.rows.from(row, 0), right = p.weight.from(column, 0);
  Vector sums[Rows * Columns] = {};
  for (i64 k = 0, whole = p.depth / kLanes * kLanes; k < whole; k += kLanes) {
    Vector weights[Columns];
    SF_UNROLL for (int n = 0; n < Columns; ++n) {
      weights[n] = loaded(right.at(n * apart, 0) + k);
      prefetch<1, 0>(right.data, n * apart * right.row_stride + k + kFloatsAhead);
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
  finish_dots(p, row, Rows, column, Columns, apart, (const float*)totals);
}

template <int Columns> SF_INLINE void dot_columns(const Linear<float>& p, i64 column, i64 apart) {
  i64 row = 0;
  if constexpr (Columns <= 3) {
    for (; row + 8 <= p.count; row += 8) dots<8, Columns>(p, row, column, apart);
  }
  for (; row + 2 <= p.count; row += 2) dots<2, Columns>(p, row, column, apart);
  if (row < p.count) dots<1, Columns>(p, row, column, apart);
}

// The weight is read in long runs that lie far apart, which the processor fetches fastest.
template <int Runs> SF_INLINE void by_dots(const Linear<float>& p, i64 first, i64 end) {
  const i64 apart = (end - first) / Runs;
  for (i64 column = first; column < first + apart; ++column) dot_columns<Runs>(p, column, apart);
  for (i64 column = first + Runs * apart; column < end; ++column) dot_columns<1>(p, column, 1);
}

// Whole panels of a weight that lies across the depth are read where they are.
SF_OUTLINE int in_place(const Linear<float>& p, i64 first, i64 end) {
  const i64 whole = end / kPanel * kPanel;
  alignas(64) float bias[kPanel] = {};
  for (i64 k = 0; k < p.depth; k += kStreams) {
    for (i64 column = first; column < whole; column += kPanel) {
      const Strip right = {p.weight.at(column, k), p.weight.column_stride};
      const Strip target = {p.result + column, p.width}, start = k ? target : Strip{bias, 0};
      if (p.bias && k == 0) SF_MEMCPY(bias, p.bias + column, sizeof(bias));
      multiply(p.rows.from(0, k), p.count, right, min(kStreams, p.depth - k), start, target);
    }
  }
  return whole < end ? by_panels(p, whole, end) : 0;
}

}  // namespace sf

// sizes: those of `in_tasks`.
extern "C" int shardfuse_linear(const i64* sizes, int threads, const float* rows,
                                const float* weight, const float* bias, float* result) {
  using namespace sf;
  const bool is_few = sizes[0] <= kFewRows;
  const auto multiply = [&](const Linear<float>& p, i64 first, i64 end) {
    if (is_few && p.rows.column_stride == 1 && p.weight.column_stride == 1) {
      return p.count < 8 ? by_dots<kStreams>(p, first, end) : by_dots<3>(p, first, end), 0;
    }
    return is_few && p.weight.row_stride == 1 ? in_place(p, first, end) : by_panels(p, first, end);
  };
  return in_tasks(sizes, threads, rows, weight, bias, result, multiply);
}
