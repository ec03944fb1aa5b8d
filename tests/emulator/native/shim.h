// CUDA's keywords and built-ins, for g++. This comes before a kernel's own text.
#include "interface.h"

// g++ does not check a struct that a call reads or writes in place, so no call may remain.
#define __global__ __attribute__((flatten))
#define __device__ __attribute__((always_inline))
#define __forceinline__ inline
#define __host__
#define __restrict__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Only thread_local both implies `static` and may follow `extern`. No array reaches 64 KB, so the
// alignment leaves a gap after each, for an overrun to land in.
#define __shared__ thread_local __attribute__((used, aligned(65536)))
#define BUILT_IN __device__ inline

// Each thread sees constants, and g++ adds no check to the read of a constant.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// A declaration inside shardfuse's namespace means the same memory as one outside.
namespace sf { extern thread_local unsigned char dynamic_shared[] asm("dynamic_shared"); }

#define VECTORS(name, T)                                   \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };       \
  struct __align__(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  BUILT_IN name##2 make_##name##2(T x, T y) { return {x, y}; } \
  BUILT_IN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uint, unsigned) VECTORS(int, int) VECTORS(float, float)
#undef VECTORS

namespace emulator {

template <size_t Bytes> struct Unsigned { typedef void type; };
template <> struct Unsigned<2> { typedef unsigned short type; };
template <> struct Unsigned<4> { typedef unsigned type; };
template <> struct Unsigned<8> { typedef unsigned long long type; };
template <> struct Unsigned<16> { typedef unsigned __int128 type; };

// g++'s own memcpy goes unchecked. An assignment is checked, and is free between registers.
template <size_t Known> BUILT_IN void* copy(void* to, const void* from, size_t bytes) {
  if constexpr (__is_same(typename Unsigned<Known>::type, void)) {
    return checked_copy(to, from, bytes);
  } else {
    struct __attribute__((packed)) Unaligned { typename Unsigned<Known>::type bits; };
    ((Unaligned*)to)->bits = ((const Unaligned*)from)->bits;
    return to;
  }
}

template <class T> BUILT_IN T from_lane(unsigned mask, T value, int source) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 4 or 8 bytes");
  typedef typename Unsigned<sizeof(T)>::type Bits;
  return __builtin_bit_cast(T, (Bits)shuffle(mask, __builtin_bit_cast(Bits, value), source));
}

template <class T> __attribute__((noipa, no_sanitize("thread", "undefined")))
T add_unchecked(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

}  // namespace emulator

#define memcpy(to, from, ...) \
  emulator::copy<(__builtin_constant_p(__VA_ARGS__) ? (__VA_ARGS__) : 0)>(to, from, __VA_ARGS__)
#define memset emulator::checked_fill
#define printf emulator::print

BUILT_IN void __trap() { emulator::trap(); }
BUILT_IN void __syncthreads() { emulator::sync_block(); }
BUILT_IN void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }

// `width` cuts a warp into segments. A lane whose source is past its segment keeps its own value.
template <class T> BUILT_IN T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::from_lane(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T> BUILT_IN T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int own = emulator::lane(), source = own ^ (bits & 31);
  return emulator::from_lane(mask, value, source <= (own | (width - 1)) ? source : own);
}
template <class T> BUILT_IN T __shfl_down_sync(unsigned mask, T value, int by, int width = 32) {
  const int own = emulator::lane(), source = own + (by & 31);
  return emulator::from_lane(mask, value, source <= (own | (width - 1)) ? source : own);
}
template <class T> BUILT_IN T __shfl_up_sync(unsigned mask, T value, int by, int width = 32) {
  const int own = emulator::lane(), source = own - (by & 31);
  return emulator::from_lane(mask, value, source >= (own & -width) ? source : own);
}

#define ATOMIC_ADD(T)                               \
  BUILT_IN T atomicAdd(T* address, T value) {       \
    emulator::check_atomic(address, sizeof(T));     \
    return emulator::add_unchecked(address, value); \
  }
ATOMIC_ADD(int) ATOMIC_ADD(unsigned) ATOMIC_ADD(unsigned long long)
ATOMIC_ADD(float) ATOMIC_ADD(double)
#undef ATOMIC_ADD

// Declared here, since <math.h> takes longer to parse than most kernels do.
extern "C" {
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(ceil) UNARY(floor) UNARY(trunc) UNARY(rint) UNARY(nearbyint) UNARY(round)
UNARY(sqrt) UNARY(cbrt) UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(fmod) BINARY(remainder) BINARY(pow) BINARY(atan2) BINARY(hypot)
BINARY(fmin) BINARY(fmax) BINARY(copysign) BINARY(nextafter)
double fma(double, double, double);
float fmaf(float, float, float);
#undef UNARY
#undef BINARY
}
BUILT_IN double rsqrt(double x) { return 1 / sqrt(x); }
BUILT_IN float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class A, class B> BUILT_IN auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B> BUILT_IN auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class T> BUILT_IN T __ldg(const T* address) { return *address; }
BUILT_IN unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
BUILT_IN unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
#undef BUILT_IN

namespace emulator {

struct Parameter { int bytes; char kind; };
template <class T> constexpr char kind_of = __is_class(T) ? 's' : 'i';
template <class T> constexpr char kind_of<T*> = 'p';
template <> constexpr char kind_of<float> = 'f';
template <> constexpr char kind_of<double> = 'f';

template <class Function> struct Signature;
template <class... T> struct Signature<void(T...)> {
  static constexpr Parameter parameters[] = {{sizeof(T), kind_of<T>}..., {0, 0}};

  template <size_t... Position> __attribute__((noipa, no_sanitize("thread", "undefined")))
  static void unpack(void (*kernel)(T...), void** arguments) {
    kernel(*(T*)arguments[Position]...);
  }
  static void call(void (*kernel)(T...), void** arguments) {
    unpack<__integer_pack(sizeof...(T))...>(kernel, arguments);
  }
};

constexpr int max_threads(int threads = 1024, int /* blocks per multiprocessor */ = 0) {
  return threads;
}

}  // namespace emulator

// The symbol table gives each static shared array's distance from this.
thread_local char emulator_anchor;

// Follows the kernel's text. The rest of the arguments are those of its __launch_bounds__.
#define EMULATOR_EXPORT(kernel, ...)                                                           \
  _Pragma("GCC visibility push(default)") extern "C" {                                         \
    void emulator_entry(void** arguments) {                                                    \
      emulator::Signature<decltype(kernel)>::call(kernel, arguments);                          \
    }                                                                                          \
    const void* emulator_parameters = emulator::Signature<decltype(kernel)>::parameters;       \
    int emulator_max_threads = emulator::max_threads(__VA_ARGS__);                             \
    void* emulator_anchor_address() { return &emulator_anchor; }                               \
  }
