// The 8-bit floating types, for the kernels that have them. Casts round as torch's do.
typedef u8 e4m3_bits;
typedef u8 e5m2_bits;
typedef u8 e8m0_bits;

namespace sf {

// Rounds to nearest even. Magnitudes past `Largest` become it.
template <int Digits, int Bias, unsigned Largest> SF_INLINE u8 to_float8(float x) {
  const unsigned bits = bit_cast<unsigned>(x), magnitude = bits & 0x7fffffffu;
  const unsigned dropped = 23 - Digits, is_odd = (magnitude >> dropped) & 1u;
  const unsigned rebiased = magnitude - ((127u - Bias) << 23);
  const unsigned normal = (rebiased + (1u << (dropped - 1)) - 1u + is_odd) >> dropped;
  // Floats near this one are as far apart as the subnormals, so the addition does the rounding.
  const unsigned coarse = (151u - Bias - Digits) << 23;
  const float shifted = bit_cast<float>(magnitude) + bit_cast<float>(coarse);
  const unsigned subnormal = bit_cast<unsigned>(shifted) - coarse;
  const unsigned rounded = magnitude < (128u - Bias) << 23 ? subnormal : min(normal, Largest);
  return (magnitude > 0x7f800000u ? 0x7fu : rounded) | ((bits >> 24) & 0x80u);
}

// e4m3 has no infinity, and stops at 448.
SF_INLINE e4m3_bits to_e4m3(float x) { return to_float8<3, 7, 0x7eu>(x); }
SF_INLINE e5m2_bits to_e5m2(float x) { return to_float8<2, 15, 0x7cu>(x); }

SF_INLINE float from_e4m3(e4m3_bits bits) {
  const unsigned magnitude = bits & 0x7fu;
  const unsigned rebias = magnitude == 0x7fu ? 240u << 23 : 120u << 23;
  const unsigned subnormal = bit_cast<unsigned>((float)(int)magnitude * 0x1p-9f);
  const unsigned positive = magnitude < 8u ? subnormal : (magnitude << 20) + rebias;
  return bit_cast<float>(positive | (bits & 0x80u) << 24);
}

SF_INLINE float from_e5m2(e5m2_bits bits) { return from_half(bits << 8); }

// e8m0 is an exponent alone: it has no sign, no zero and no infinity. Ties round up, but 2^-127,
// which as a float looks like one, is exact.
SF_INLINE e8m0_bits to_e8m0(float x) {
  const unsigned magnitude = bit_cast<unsigned>(x) & 0x7fffffffu;
  return magnitude == 0x400000u ? 0u : min((magnitude + 0x400000u) >> 23, 0xffu);
}

SF_INLINE float from_e8m0(e8m0_bits bits) {
  const bool is_an_end = bits == 0 || bits == 0xff;  // a subnormal, and NaN
  return bit_cast<float>((unsigned)bits << 23 | (is_an_end ? 0x400000u : 0u));
}

}  // namespace sf
