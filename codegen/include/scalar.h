// Scalar types and ops, for both back ends. Each defines the SF_ macros that are not here.
typedef long long i64;
typedef unsigned long long u64;
typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short half_bits;
typedef unsigned short bfloat_bits;

namespace sf {

template <class To, class From> SF_INLINE To bit_cast(From from) {
  To to;
  SF_MEMCPY(&to, &from, sizeof(To));
  return to;
}

SF_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }
SF_INLINE float not_a_number() { return bit_cast<float>(0x7fc00000u); }

SF_INLINE float from_bfloat(bfloat_bits bits) { return bit_cast<float>((unsigned)bits << 16); }

SF_INLINE bfloat_bits to_bfloat(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  bfloat_bits bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = bit_cast<unsigned>(x);
  const unsigned nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return x != x ? 0x7fc0u : nearest_even;
#endif
}

SF_INLINE float from_half(half_bits bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  const unsigned magnitude = bits & 0x7fffu;
  const unsigned rebias = magnitude >= 0x7c00u ? 224u << 23 : 112u << 23;
  const unsigned subnormal = bit_cast<unsigned>((float)(int)magnitude * 0x1p-24f);
  const unsigned positive = magnitude < 0x400u ? subnormal : (magnitude << 13) + rebias;
  return bit_cast<float>(positive | (bits & 0x8000u) << 16);
#endif
}

SF_INLINE half_bits to_half(float x) {
#ifdef __CUDA_ARCH__
  half_bits bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = bit_cast<unsigned>(x), magnitude = bits & 0x7fffffffu;
  const unsigned normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const unsigned subnormal = bit_cast<unsigned>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const unsigned finite = magnitude < (113u << 23) ? subnormal : normal;
  const unsigned too_large = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return (magnitude >= (143u << 23) ? too_large : finite) | ((bits >> 16) & 0x8000u);
#endif
}

// Integers wrap, as torch's do; C++ defines that only for unsigned types.
template <class T> struct Wrapping { typedef T type; };
template <> struct Wrapping<i8> { typedef u8 type; };
template <> struct Wrapping<short> { typedef unsigned short type; };
template <> struct Wrapping<int> { typedef unsigned type; };
template <> struct Wrapping<i64> { typedef u64 type; };
template <class T> using wrapping = typename Wrapping<T>::type;

template <class T> SF_INLINE T add(T a, T b) { return (wrapping<T>)a + (wrapping<T>)b; }
template <class T> SF_INLINE T sub(T a, T b) { return (wrapping<T>)a - (wrapping<T>)b; }
template <class T> SF_INLINE T mul(T a, T b) { return (wrapping<T>)a * (wrapping<T>)b; }
SF_INLINE short mul(short a, short b) { return a * b; }  // unsigned ones could overflow an int
template <class T> SF_INLINE T neg(T a) { return -(wrapping<T>)a; }
template <class T> SF_INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> SF_INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }

// The integer forms. A zero divisor must not end the process; `check` reports it.
template <class T> SF_INLINE bool is_minus_one(T a) { return a == (T)-1 && a < (T)1; }
template <class T> SF_INLINE T abs(T a) { return a < (T)1 ? neg(a) : a; }
template <class T> SF_INLINE T div(T a, T b) {
  return b == 0 ? 0 : is_minus_one(b) ? neg(a) : a / b;
}
template <class T> SF_INLINE T fmod(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> SF_INLINE T pow(T base, T exponent) {
  if (exponent < (T)1 && exponent != 0) {
    return is_minus_one(base) ? ((exponent & 1) ? base : 1) : base == 1;
  }
  T result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base)) {
    if (exponent & 1) result = mul(result, base);
  }
  return result;
}
template <class T> SF_INLINE T gcd(T a, T b) {
  while (b != 0) {
    const T rest = fmod(a, b);
    a = b, b = rest;
  }
  return abs(a);
}
template <class T> SF_INLINE bool shifts_all_out(T count) { return (u64)count >= 8 * sizeof(T); }
template <class T> SF_INLINE T bitwise_left_shift(T a, T count) {
  return shifts_all_out(count) ? 0 : (wrapping<T>)a << count;
}
template <class T> SF_INLINE T logical_right_shift(T a, T count) {
  return shifts_all_out(count) ? 0 : (wrapping<T>)a >> count;
}
template <class T> SF_INLINE T bitwise_right_shift(T a, T count) {
  return shifts_all_out(count) ? a >> (8 * sizeof(T) - 1) >> 1 : a >> count;
}
SF_INLINE float div(float a, float b) { return a / b; }
SF_INLINE double div(double a, double b) { return a / b; }

// The functions of index formulas. Wherever a result is used, no operand is negative.
template <class T> SF_INLINE T floorDiv(T a, T b) { return a / b; }
template <class T> SF_INLINE T ceilDiv(T a, T b) { return (a + b - 1) / b; }
template <class T> SF_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> SF_INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> SF_INLINE u8 in_range(T index, T size) {
  return (wrapping<T>)index < (wrapping<T>)size;
}

SF_INLINE i64 lookup(i64 index, i64 size, bool wanted, int& failed) {
  const bool found = in_range(index, size);
  failed |= wanted & !found;
  return found ? index : -1;
}

template <class T> SF_INLINE T check(T value, bool fails, int bit, int& failed) {
  failed |= fails ? bit : 0;
  return value;
}

template <class T> SF_INLINE i64 search(const T* ascending, i64 size, i64 stride, i64 wanted) {
  i64 low = -1;
  while (size - low > 1) {
    const i64 middle = (low + size) / 2;
    if ((i64)ascending[middle * stride] <= wanted) low = middle;
    else size = middle;
  }
  return low;
}

// Philox4x32-10 (Salmon et al., 2011), whose counter is (block, offset). A block is the random
// words of the four indices from 4 * block. Their upper halves, if any, are a block of their own.
SF_INLINE void philox(i64 seed, i64 offset, i64 block, bool is_upper, int* words) {
  unsigned a = block, b = (u64)block >> 32 ^ (unsigned)is_upper << 31;
  unsigned c = offset, d = (u64)offset >> 32, low = seed, high = (u64)seed >> 32;
  SF_UNROLL
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const u64 first = (u64)0xd2511f53u * a, second = (u64)0xcd9e8d57u * c;
    a = (unsigned)(second >> 32) ^ b ^ low, b = second;
    c = (unsigned)(first >> 32) ^ d ^ high, d = first;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

// An array that is indexed by a variable would leave the registers.
SF_INLINE int word_at(const int* words, int index) {
  const int a = words[0], b = words[1], c = words[2], d = words[3];
  return index & 2 ? (index & 1 ? d : c) : (index & 1 ? b : a);
}

// For an element that cannot share its block with its neighbours.
SF_INLINE int draw(i64 seed, i64 offset, i64 index, bool is_upper) {
  int words[4];
  philox(seed, offset, index >> 2, is_upper, words);
  return word_at(words, index);
}

template <class T> struct Limits {
  static SF_INLINE T highest() { return infinity(); }
  static SF_INLINE T lowest() { return -infinity(); }
};
#define SF_LIMITS(T, low, high)                  \
  template <> struct Limits<T> {                 \
    static SF_INLINE T highest() { return high; } \
    static SF_INLINE T lowest() { return low; }   \
  };
SF_LIMITS(u8, 0, 0xff)
SF_LIMITS(i8, -0x80, 0x7f)
SF_LIMITS(short, -0x8000, 0x7fff)
SF_LIMITS(int, -0x7fffffff - 1, 0x7fffffff)
SF_LIMITS(i64, -0x7fffffffffffffffLL - 1, 0x7fffffffffffffffLL)
SF_LIMITS(u64, 0, ~0ULL)

// C++ leaves a float that does not fit undefined, and GCC folds it to another number than x86's.
template <class T, class From> SF_INLINE T to_integer(From x) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  const From lowest = Limits<T>::lowest();
  return (T)((x > lowest) & (x < -lowest) ? x : lowest);
#else
  return (T)x;
#endif
}

#define SF_REDUCER(Name, start, step)                        \
  template <class T> struct Name {                           \
    static SF_INLINE T identity() { return start; }          \
    static SF_INLINE T combine(T a, T b) { return step(a, b); } \
  };
SF_REDUCER(Sum, 0, add)
SF_REDUCER(Prod, 1, mul)
SF_REDUCER(Max, Limits<T>::lowest(), maximum)
SF_REDUCER(Min, Limits<T>::highest(), minimum)
SF_REDUCER(All, 1, minimum)

// SF_LIBM(name) is the C library's function of that name.
#define SF_UNARY_DOUBLE(name, c_name) \
  SF_INLINE double name(double x) { return SF_LIBM(c_name)(x); }
#define SF_UNARY(name, c_name)  \
  SF_UNARY_DOUBLE(name, c_name) \
  SF_INLINE float name(float x) { return SF_LIBM(c_name##f)(x); }
#define SF_BINARY(name)                                                      \
  SF_INLINE double name(double a, double b) { return SF_LIBM(name)(a, b); } \
  SF_INLINE float name(float a, float b) { return SF_LIBM(name##f)(a, b); }
#define SF_SAME_NAME(name) SF_UNARY(name, name)
SF_UNARY(abs, fabs) SF_UNARY(round, rint)
SF_SAME_NAME(ceil) SF_SAME_NAME(floor) SF_SAME_NAME(trunc) SF_SAME_NAME(sqrt)
SF_SAME_NAME(exp2) SF_SAME_NAME(expm1) SF_SAME_NAME(erfc) SF_SAME_NAME(lgamma)
SF_SAME_NAME(log) SF_SAME_NAME(log2) SF_SAME_NAME(log10) SF_SAME_NAME(log1p)
SF_SAME_NAME(sin) SF_SAME_NAME(cos) SF_SAME_NAME(tan) SF_SAME_NAME(sinh) SF_SAME_NAME(cosh)
SF_SAME_NAME(asin) SF_SAME_NAME(acos) SF_SAME_NAME(atan)
SF_SAME_NAME(asinh) SF_SAME_NAME(acosh) SF_SAME_NAME(atanh)
SF_BINARY(fmod) SF_BINARY(pow) SF_BINARY(atan2) SF_BINARY(nextafter)
SF_UNARY_DOUBLE(exp, exp) SF_UNARY_DOUBLE(tanh, tanh) SF_UNARY_DOUBLE(erf, erf)

// Each back end has its own.
SF_INLINE float exp(float x);
SF_INLINE float tanh(float x);
SF_INLINE float erf(float x);

template <class T> SF_INLINE T reciprocal(T x) { return 1 / x; }
template <class T> SF_INLINE T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> SF_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

#ifdef __CUDA_ARCH__
SF_SAME_NAME(erfinv) SF_SAME_NAME(erfcinv)
#else
// The x whose erf is `y`, which is not negative, and whose erfc is `rest`. Only the smaller of the
// two need be exact. Winitzki's estimate has three digits, and Newton's method finds the others.
template <class T> SF_INLINE T inverse_erf(T y, T rest) {
  if (!(rest > 0)) return rest == 0 ? infinity() : not_a_number();
  const T logarithm = log(rest) + log1p(y), middle = 4.330746750799873 + logarithm / 2;
  T x = y < 1e-3 ? y : sqrt(sqrt(middle * middle - logarithm / 0.147) - middle);
  for (int step = 0; step < 4; ++step) {
    if (y < rest) {
      x += (y - erf(x)) * 0.886226925452758 * exp(x * x);
    } else {  // the tail is far from straight, and its logarithm is not
      const T tail = log(max(erfc(x), 0x1p-1074));
      x += (tail - log(rest)) * 0.886226925452758 * exp(x * x + tail);
    }
  }
  return x;
}
template <class T> SF_INLINE T erfinv(T y) {
  const double x = inverse_erf<double>(abs(y), 1.0 - abs(y));
  return y == 0 ? y : y < 0 ? -x : x;
}
template <class T> SF_INLINE T erfcinv(T rest) {
  const double x = inverse_erf<double>(abs(1.0 - rest), rest > 1 ? 2.0 - rest : rest);
  return rest > 1 ? -x : x;
}
#endif

// The sum of exp(x - max), for the max so far.
template <class T> struct SumOfExps {
  T max, scaled;
  static SF_INLINE SumOfExps identity() { return {-infinity(), 0}; }
  static SF_INLINE SumOfExps of(T x) { return {x, 1}; }
  static SF_INLINE SumOfExps combine(SumOfExps a, SumOfExps b) {
    const T shrink = a.max == b.max ? 1 : exp(-abs(a.max - b.max));
    const T scaled = a.max > b.max ? a.scaled + b.scaled * shrink : a.scaled * shrink + b.scaled;
    return {maximum(a.max, b.max), scaled};
  }
  // With an infinite max, two passes would have met inf - inf.
  SF_INLINE T sum() const { return scaled + (max - max); }
};

// The sum of (x - mean)^2, for the mean so far: Welford's update, in Chan's form for two sets.
template <class T> struct SumOfSquares {
  T count, mean, squares;
  static SF_INLINE SumOfSquares identity() { return {0, 0, 0}; }
  static SF_INLINE SumOfSquares of(T x) { return {1, x, x - x}; }
  static SF_INLINE SumOfSquares combine(SumOfSquares a, SumOfSquares b) {
    const T count = a.count + b.count, gap = b.mean - a.mean;
    const T shift = gap * (b.count / max(count, (T)1));
    return {count, a.mean + shift, a.squares + b.squares + gap * a.count * shift};
  }
  template <class Wide> SF_INLINE operator SumOfSquares<Wide>() const {
    return {count, mean, squares};
  }
  SF_INLINE T sum() const { return squares; }
};

// Room for any reducer's state.
struct Slot { u64 words[3]; };

template <class Reducer> using state = decltype(Reducer::identity());
template <class Reducer> SF_INLINE state<Reducer>* states(Slot* slots) {
  return (state<Reducer>*)slots;
}

}  // namespace sf
