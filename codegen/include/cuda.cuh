// Support for CUDA kernels. It includes no toolkit header, so NVRTC needs no include path.
#define SF_CUDA
#define SF_INLINE __device__ __forceinline__
#define SF_LIBM(name) ::name
#define SF_MEMCPY memcpy
#define SF_UNROLL _Pragma("unroll")
#include "scalar.h"

namespace sf {

SF_INLINE float exp(float x) { return ::expf(x); }
SF_INLINE float tanh(float x) { return ::tanhf(x); }
SF_INLINE float erf(float x) { return ::erff(x); }

template <int Bytes> struct Word;
template <> struct Word<1> { typedef u8 type; };
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// Neighbouring elements, which move in accesses of up to 16 bytes.
template <class T, int Count> struct Pack {
  static constexpr int kWordBytes = sizeof(T) * Count < 16 ? sizeof(T) * Count : 16;
  static constexpr int kWords = sizeof(T) * Count / kWordBytes;
  typedef typename Word<kWordBytes>::type word;
  T at[Count];

  static SF_INLINE Pack load(const T* from) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const word bits = ((const word*)from)[w];
      memcpy(pack.at + w * (Count / kWords), &bits, kWordBytes);
    }
    return pack;
  }

  SF_INLINE void store(T* to) const {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      word bits;
      memcpy(&bits, at + w * (Count / kWords), kWordBytes);
      ((word*)to)[w] = bits;
    }
  }
};

// The random words of `Count` indices from `first`, which is a multiple of 4 or of `Count`.
template <int Count> struct Draws {
  int at[Count];

  SF_INLINE Draws(i64 seed, i64 offset, i64 first, bool is_upper, int) {
#pragma unroll
    for (int start = 0; start < Count; start += 4) {
      int words[4];
      philox(seed, offset, (first >> 2) + start / 4, is_upper, words);
#pragma unroll
      for (int e = 0; e < 4 && e < Count; ++e) {
        at[start + e] = word_at(words, (first & 3 & -Count) + e);
      }
    }
  }
};

// The extra column spreads each column over the banks of shared memory.
template <class T, int Side> struct Tile { T at[Side][Side + 1]; };

// Hides a value from the optimiser, which would otherwise hold every address and broadcast operand
// that follows from it in registers, from one pass and one row to the next.
SF_INLINE int opaque(int value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// Takes a row of dynamic shared memory for each y, and returns this thread's.
template <class T> SF_INLINE T* take_row(u8*& unused, int length) {
  T* const rows = (T*)unused;
  unused += (length * blockDim.y * sizeof(T) + 15) / 16 * 16;
  return rows + length * threadIdx.y;
}

template <class T> SF_INLINE T from_lane_xor(T value, int bit) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(0xffffffffu, word, bit);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class Reducer, class T> SF_INLINE T reduce_in_warp(T value, int lanes) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) {
    value = Reducer::combine(value, from_lane_xor(value, bit));
  }
  return value;
}

// Combines the threads along x, and gives each the result. Every thread of the block must call it.
// blockDim.x is a power of two up to 32, or else a multiple of 32 with blockDim.y == 1.
template <class Reducer, class T> SF_INLINE T reduce_along_x(T value, Slot* shared) {
  const int lanes = blockDim.x, lane = threadIdx.x % 32;
  value = reduce_in_warp<Reducer>(value, min(lanes, 32));
  if (lanes <= 32) return value;
  if (lane == 0) ((T*)shared)[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_in_warp<Reducer>(lane < lanes / 32 ? ((T*)shared)[lane] : Reducer::identity(), 32);
}

// The same along y, whose size is a power of two. `shared` has a slot for each thread.
template <class Reducer, class T> SF_INLINE T reduce_along_y(T value, Slot* shared) {
  T* const column = (T*)shared + threadIdx.x;
  const int stride = blockDim.x, own = threadIdx.y * stride;
  __syncthreads();
  column[own] = value;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if ((int)threadIdx.y < half) {
      column[own] = Reducer::combine(column[own], column[own + half * stride]);
    }
  }
  __syncthreads();
  return column[0];
}

template <class T> SF_INLINE void add_to(T* target, T value) { atomicAdd(target, value); }
SF_INLINE void add_to(i64* target, i64 value) { atomicAdd((u64*)target, (u64)value); }

SF_INLINE void stop_if(int failed) {
  if (failed) {
    if (failed & 1) printf("shardfuse: an index is out of range\n");
    else printf("shardfuse: an assertion about a tensor's values has failed\n");
    __trap();
  }
}

}  // namespace sf
