// Support for CPU kernels. It includes no other header, which keeps compiling quick.
#define SF_INLINE inline __attribute__((always_inline))
#define SF_LIBM(name) __builtin_##name
#define SF_MEMCPY __builtin_memcpy
#define SF_UNROLL _Pragma("GCC unroll 32")
#include "scalar.h"

typedef i64 index_t;

namespace sf {

// exp, tanh and erf have no branch and no call, so that loops over them vectorise.
// The coefficients are minimax fits of the relative error.
SF_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

SF_INLINE float polynomial(float, float last) { return last; }
template <class... Rest> SF_INLINE float polynomial(float x, float first, Rest... rest) {
  return multiply_add(polynomial(x, rest...), x, first);
}

SF_INLINE float exp(float given) {
  // Clamping the bits takes two instructions; GCC spends nine on the same with floats.
  const unsigned floored = min(bit_cast<unsigned>(given), bit_cast<unsigned>(-176.0f));
  const float x = bit_cast<float>(min((int)floored, bit_cast<int>(89.0f)));
  // x = n ln 2 + r. Adding 1.5 * 2^23 leaves n, rounded, in the low bits.
  const float shifted = multiply_add(x, 1.442695041f, 0x1.8p23f), n = shifted - 0x1.8p23f;
  const float r = multiply_add(n, -1.428606820e-06f, multiply_add(n, -0x1.62e4p-1f, x));
  const float mantissa = polynomial(r, 1.0f, 1.0f, 0.5f, 1.666657936e-01f, 4.166676449e-02f,
                                    8.362947454e-03f, 1.390549544e-03f);
  // 2^n in two factors, so that overflow and subnormals come out right. At -176 both are 0.
  const unsigned biased = bit_cast<unsigned>(shifted) - (0x4b400000u - 254u), half = biased >> 1;
  const float scaled = mantissa * bit_cast<float>(half << 23);
  const float result = scaled * bit_cast<float>((biased - half) << 23);
  return given != given ? given : result;
}

// x p(x^2) / q(x^2), for a function that has reached 1 by `limit`.
SF_INLINE float saturating(float x, float p, float q, float limit) {
  const float ratio = abs(x) * p / q;
  return __builtin_copysignf((abs(x) >= limit) | (ratio > 1.0f) ? 1.0f : ratio, x);
}

SF_INLINE float tanh(float x) {
  const float s = x * x;
  const float p = polynomial(s, 1.0f, 1.338398061e-01f, 3.498996479e-03f, 2.066126936e-05f,
                             1.341983167e-08f);
  const float q = polynomial(s, 1.0f, 4.671730209e-01f, 2.589020790e-02f, 3.291039038e-04f,
                             7.804733295e-07f);
  return saturating(x, p, q, 9.0f);
}

SF_INLINE float erf(float x) {
  const float s = x * x;
  const float p = polynomial(s, 1.128379167f, 1.898796990e-01f, 5.267933399e-02f,
                             3.742846565e-03f, 2.843393870e-04f, 2.053883986e-06f);
  const float q = polynomial(s, 1.0f, 5.016094446e-01f, 1.138914556e-01f, 1.492402151e-02f,
                             1.156933580e-03f, 3.810228783e-05f);
  return saturating(x, p, q, 3.92f);
}

// The random words of `count` indices from `first`. `Most` bounds that count.
template <int Most> struct Draws {
  int words[Most + 8];
  const int* const at;

  SF_INLINE Draws(i64 seed, i64 offset, i64 first, bool is_upper, i64 count)
      : at(words + (first & 3)) {
    const i64 blocks = ((first & 3) + count + 3) / 4;
#pragma omp simd
    for (i64 n = 0; n < blocks; ++n) philox(seed, offset, (first >> 2) + n, is_upper, words + 4 * n);
  }
};

// Asks for the cache lines of `Count` elements. The address need not be valid.
template <int Count, int Locality = 2, class T> SF_INLINE void prefetch(const T* base, i64 position) {
  for (unsigned byte = 0; byte < Count * sizeof(T); byte += 64) {
    __builtin_prefetch((const void*)((u64)base + position * sizeof(T) + byte), 0, Locality);
  }
}

// Writes a run of results past the cache, where the processor and the address allow.
template <class T, int Count> SF_INLINE void stream(T* target, const T (&run)[Count]) {
#ifdef __AVX__
#ifdef __AVX512F__
  typedef i64 Line __attribute__((vector_size(64), may_alias));
#else
  typedef i64 Line __attribute__((vector_size(32), may_alias));
#endif
  if ((u64)target % 64 == 0) {
    SF_UNROLL
    for (unsigned n = 0; n < sizeof(run) / sizeof(Line); ++n) {
      asm("vmovntdq %1, %0" : "=m"(((Line*)target)[n]) : "v"(((const Line*)run)[n]));
    }
    return;
  }
#endif
  SF_MEMCPY(target, run, sizeof(run));
}

SF_INLINE void finish_streams() {
#ifdef __AVX__
  asm volatile("sfence" ::: "memory");
#endif
}

template <class Reducer, int Lanes, class T> SF_INLINE T fold(T* lanes) {
  if constexpr (Lanes == 1) {
    return lanes[0];
  } else {
#pragma omp simd
    for (int e = 0; e < Lanes / 2; ++e) lanes[e] = Reducer::combine(lanes[e], lanes[e + Lanes / 2]);
    return fold<Reducer, Lanes / 2>(lanes);
  }
}

// The higher bits are those of a kernel's checks.
enum Failure { kIndexOutOfRange = 1, kOutOfMemory = 2 };

template <class T> struct Scratch {
  const i64 count;
  T* const data = count ? (T*)__builtin_malloc(count * sizeof(T)) : nullptr;
  explicit Scratch(i64 count) : count(count) {}
  ~Scratch() { __builtin_free(data); }
  bool missing() const { return count && !data; }
};

typedef int (*Work)(const void* context, i64 first, i64 last, int stage, Slot* partials);

// The loader points this at the function of threads.h.
extern "C" {
int (*shardfuse_deal)(i64 tasks, int stages, i64 slots, int threads, Work, const void* context);
}

// Deals the tasks to threads, once for each stage. Returns the Failures, or 0.
template <class F> SF_INLINE int run(i64 tasks, int stages, i64 slots, int threads, const F& f) {
  const Work work = [](const void* context, i64 first, i64 last, int stage, Slot* partials) -> int {
    return (*(const F*)context)(first, last, stage, partials);
  };
  return shardfuse_deal(tasks, stages, slots, threads, work, &f);
}

}  // namespace sf
