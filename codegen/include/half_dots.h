// result = rows @ weight^T + bias, for a few rows of halves. They are summed in float32.
// An element's bits do not depend on the number of threads.
#include "cpu.h"

namespace sf {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kColumns = 4, kHalvesAhead = 512;
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));
typedef unsigned short Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

struct Dots {
  const float* rows;
  const unsigned short *weight, *bias;
  void* result;
  i64 count, width, depth, stride;
  bool widens;
};

template <bool IsBfloat> SF_INLINE float widened(unsigned short bits) {
  return IsBfloat ? from_bfloat(bits) : from_half(bits);
}

template <bool IsBfloat> SF_INLINE Floats converted(const unsigned short* bits) {
#if defined(__AVX2__) && defined(__F16C__)  // GCC would work on half a register at a time
  Words words;
  if constexpr (IsBfloat) asm("vpmovzxwd %1, %0" : "=v"(words) : "m"(*(const Halves*)bits));
  else asm("vcvtph2ps %1, %0" : "=v"(words) : "m"(*(const Halves*)bits));
  return (Floats)(IsBfloat ? words << 16 : words);
#else
  if (IsBfloat) return (Floats)(__builtin_convertvector(*(const Halves*)bits, Words) << 16);
  Floats values;
  for (int e = 0; e < kLanes; ++e) values[e] = from_half(bits[e]);
  return values;
#endif
}

template <bool IsBfloat, int Rows, int Columns>
SF_INLINE void dots(const Dots& p, i64 row, i64 column, i64 apart) {
  const float* left = p.rows + row * p.depth;
  const unsigned short* right = p.weight + column * p.stride;
  const i64 whole = p.depth / kLanes * kLanes, stride = apart * p.stride;
  Floats sums[Rows][Columns] = {};
  for (i64 k = 0; k < whole; k += kLanes) {
    SF_UNROLL for (int n = 0; n < Columns; ++n) {
      const Floats weights = converted<IsBfloat>(right + n * stride + k);
      prefetch<1, 0>(right, n * stride + k + kHalvesAhead);
      SF_UNROLL for (int m = 0; m < Rows; ++m) {
        sums[m][n] += *(const Floats*)(left + m * p.depth + k) * weights;
      }
    }
  }
  SF_UNROLL for (int m = 0; m < Rows; ++m) {
    SF_UNROLL for (int n = 0; n < Columns; ++n) {
      float lanes[kLanes];
      *(Floats*)lanes = sums[m][n];
      float total = fold<Sum<float>, kLanes>(lanes);
      for (i64 k = whole; k < p.depth; ++k) {
        total += left[m * p.depth + k] * widened<IsBfloat>(right[n * stride + k]);
      }
      if (p.bias) total += widened<IsBfloat>(p.bias[column + n * apart]);
      const i64 at = (row + m) * p.width + column + n * apart;
      if (p.widens) ((float*)p.result)[at] = total;
      else ((unsigned short*)p.result)[at] = IsBfloat ? to_bfloat(total) : to_half(total);
    }
  }
}

template <bool IsBfloat, int Columns>
SF_INLINE void dot_columns(const Dots& p, i64 column, i64 apart) {
  i64 row = 0;
  for (; row + 2 <= p.count; row += 2) dots<IsBfloat, 2, Columns>(p, row, column, apart);
  if (row < p.count) dots<IsBfloat, 1, Columns>(p, row, column, apart);
}

// The weight is read in long runs that lie far apart, which the processor fetches fastest.
template <bool IsBfloat> void by_dots(const Dots& p, i64 column, i64 end) {
  const i64 apart = (end - column) / kColumns, rest = column + kColumns * apart;
  for (i64 n = 0; n < apart; ++n) dot_columns<IsBfloat, kColumns>(p, column + n, apart);
  for (column = rest; column < end; ++column) dot_columns<IsBfloat, 1>(p, column, 1);
}

}  // namespace sf

// sizes: rows, columns and depth; the two strides of the rows; the stride between the weight's
// rows; whether they are bfloat16; whether the result stays in float32.
extern "C" int shardfuse_half_dots(const i64* sizes, int threads, const unsigned short* rows,
                                   const unsigned short* weight, const unsigned short* bias,
                                   void* result) {
  using namespace sf;
  const i64 count = sizes[0], depth = sizes[2], row_stride = sizes[3], step = sizes[4];
  const bool is_bfloat = sizes[6];
  const Scratch<float> wide(count * depth);
  if (wide.missing()) return kOutOfMemory;
  for (i64 row = 0; row < count; ++row) {
    for (i64 k = 0; k < depth; ++k) {
      const unsigned short bits = rows[row * row_stride + k * step];
      wide.data[row * depth + k] = is_bfloat ? from_bfloat(bits) : from_half(bits);
    }
  }
  const Dots p = {wide.data, weight, bias, result, count, sizes[1], depth, sizes[5], !!sizes[7]};
  const auto work = [&](i64 task, i64 last, int, Slot*) {
    (is_bfloat ? by_dots<true> : by_dots<false>)(p, task * kColumns, min(last * kColumns, p.width));
    return 0;
  };
  return run(ceilDiv<i64>(p.width, kColumns), 1, 0, threads, work);
}
