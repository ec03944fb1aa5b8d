// Tiles of matrix products, for processors with 32 vector registers of 16 floats.
// With `InPairs`, each float of an operand holds two bfloat16s that are neighbours along the depth.
#include "cpu.h"

#define SF_OUTLINE static __attribute__((noinline))
#define SF_EACH_COLUMN _Pragma("omp simd") for (int e = 0; e < kPanel; ++e)
#ifdef __clang__
#define SF_SHUFFLE __builtin_shufflevector
#else
#define SF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (sf::Order){__VA_ARGS__})
#endif

namespace sf {

typedef float Vector __attribute__((vector_size(64), aligned(4), may_alias));
typedef int Order __attribute__((vector_size(64)));
constexpr int kLanes = 16;
// A tile of results stays in registers: kRows rows of one panel, which is kVectors wide.
constexpr int kRows = 6, kVectors = 4, kPanel = kVectors * kLanes;

template <class T> struct MatrixOf {
  const T* data;
  i64 row_stride, column_stride;
  SF_INLINE const T* at(i64 row, i64 column) const {
    return data + row * row_stride + column * column_stride;
  }
  SF_INLINE MatrixOf from(i64 row, i64 column) const {
    return {at(row, column), row_stride, column_stride};
  }
  SF_INLINE MatrixOf transposed() const { return {data, column_stride, row_stride}; }
};
typedef MatrixOf<float> Matrix;

// Rows of kPanel floats, on cache lines.
struct Panel {
  const Scratch<float> memory;
  float* const data = (float*)(((u64)memory.data + 63) / 64 * 64);
  explicit Panel(i64 rows) : memory(rows * kPanel + kLanes) {}
};

// kPanel columns of a matrix whose rows lie along memory. With a stride of 0, all rows are one.
struct Strip {
  const float* data;
  i64 stride = kPanel;
  SF_INLINE Vector* operator[](i64 row) const { return (Vector*)(data + row * stride); }
  SF_INLINE Strip from(i64 row) const { return {data + row * stride, stride}; }
};

SF_INLINE Vector with_pairs(Vector sum, const float* left, Vector right) {
  Order own = Order{} + bit_cast<int>(*left);
#ifdef __AVX512BF16__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(own), "v"(right));
  return sum;
#else
  sum += (Vector)(own >> 16 << 16) * (Vector)((Order)right >> 16 << 16);
  return sum + (Vector)(own << 16) * (Vector)((Order)right << 16);
#endif
}

template <int Rows, bool InPairs>
SF_OUTLINE void multiply_tile(const Matrix& left, Strip right, i64 depth, Strip start,
                              Strip target) {
  Vector sums[Rows * kVectors];
  SF_UNROLL for (int n = 0; n < Rows * kVectors; ++n) {
    sums[n] = start[n / kVectors][n % kVectors];
    __builtin_prefetch(&target[n / kVectors][n % kVectors], 1);
  }
  for (i64 k = 0; k < depth; ++k) {
    SF_UNROLL for (int n = 0; n < Rows * kVectors; ++n) {
      const float* own = left.at(n / kVectors, k);
      const Vector theirs = right[k][n % kVectors];
      sums[n] = InPairs ? with_pairs(sums[n], own, theirs) : sums[n] + *own * theirs;
    }
  }
  SF_UNROLL for (int n = 0; n < Rows * kVectors; ++n) target[n / kVectors][n % kVectors] = sums[n];
}

// target = start + left @ right
template <bool InPairs = false, int Rows = kRows>
SF_INLINE void multiply(Matrix left, i64 rows, Strip right, i64 depth, Strip start, Strip target) {
  i64 row = 0;
  for (; row + Rows <= rows; row += Rows) {
    multiply_tile<Rows, InPairs>(left.from(row, 0), right, depth, start.from(row), target.from(row));
  }
  if constexpr (Rows > 1) {
    multiply<InPairs, Rows == kRows ? 2 : 1>(left.from(row, 0), rows - row, right, depth,
                                             start.from(row), target.from(row));
  }
}

#define SF_ZIP(a, b, n)                                                                          \
  SF_SHUFFLE(a, b, n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, \
             n + 21, n + 6, n + 22, n + 7, n + 23)

// Four perfect shuffles transpose 16 x 16.
SF_INLINE void transpose(const float* source, i64 source_stride, float* target, i64 target_stride) {
  Vector rows[2][kLanes];
  SF_UNROLL
  for (int n = 0; n < kLanes; ++n) rows[0][n] = *(const Vector*)(source + n * source_stride);
  SF_UNROLL for (int step = 0; step < 4; ++step) {
    const Vector* from = rows[step % 2];
    SF_UNROLL for (int n = 0; n < 8; ++n) {
      rows[1 - step % 2][2 * n] = SF_ZIP(from[n], from[n + 8], 0);
      rows[1 - step % 2][2 * n + 1] = SF_ZIP(from[n], from[n + 8], 8);
    }
  }
  SF_UNROLL for (int n = 0; n < kLanes; ++n) *(Vector*)(target + n * target_stride) = rows[0][n];
}

// Into rows that are `target_stride` apart, from a matrix in any order.
SF_OUTLINE void copy(Matrix source, i64 rows, i64 columns, float* target, i64 target_stride) {
  const bool is_turned = source.row_stride == 1;
  const i64 whole_rows = is_turned ? rows / kLanes * kLanes : 0, whole = columns / kLanes * kLanes;
  for (i64 column = 0; column < whole; column += kLanes) {
    for (i64 row = 0; row < whole_rows; row += kLanes) {
      transpose(source.at(row, column), source.column_stride, target + row * target_stride + column,
                target_stride);
    }
  }
  for (i64 row = 0; row < rows; ++row) {
    i64 column = row < whole_rows ? whole : 0;
    for (; source.column_stride == 1 && column < whole; column += kLanes) {
      *(Vector*)(target + row * target_stride + column) = *(const Vector*)source.at(row, column);
    }
#pragma GCC unroll 1
    for (; column < columns; ++column) {
      target[row * target_stride + column] = *source.at(row, column);
    }
  }
}

SF_INLINE void pack(Matrix source, i64 rows, i64 columns, float* panel) {
  if (columns < kPanel) __builtin_memset(panel, 0, rows * kPanel * sizeof(float));
  copy(source, rows, columns, panel, kPanel);
}

// Two rows become one of pairs. An odd last row is paired with zeros.
SF_OUTLINE void pack(MatrixOf<bfloat_bits> source, i64 rows, i64 columns, float* panel) {
  if (columns < kPanel) __builtin_memset(panel, 0, ceilDiv<i64>(rows, 2) * kPanel * sizeof(float));
  const i64 step = source.column_stride;
  i64 row = 0;
  if (source.row_stride == 1 && step % 2 == 0) {
    copy({(const float*)source.data, 1, step / 2}, rows / 2, columns, panel, kPanel);
    row = rows / 2 * 2;
  }
  for (; row < rows; row += 2) {
    const bfloat_bits *low = source.at(row, 0), *high = source.at(min(row + 1, rows - 1), 0);
    const unsigned kept = row + 1 < rows ? ~0u : 0xffffu;
    const auto pair = [&](i64 at) { return bit_cast<float>((low[at] | high[at] * 65536u) & kept); };
    float* const target = panel + row / 2 * kPanel;
    if (step == 1 && columns == kPanel) {
      SF_EACH_COLUMN target[e] = pair(e);
    } else {
      for (i64 e = 0; e < columns; ++e) target[e] = pair(e * step);
    }
  }
}

}  // namespace sf
