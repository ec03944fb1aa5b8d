// Complex numbers, for the kernels that have them. As in C's Annex G, branch cuts follow the sign of
// zero, and a function keeps its limit where a part is infinite, even if the other part is NaN.
namespace sf {

template <class T> struct Complex {
  T re, im;
  Complex() = default;
  SF_INLINE Complex(T re, T im = 0) : re(re), im(im) {}
  template <class U> SF_INLINE Complex(Complex<U> other) : re(other.re), im(other.im) {}

  friend SF_INLINE Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend SF_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend SF_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend SF_INLINE Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  // Smith's method, which squares nothing that could overflow.
  friend SF_INLINE Complex operator/(Complex a, Complex b) {
    if (b == 0) return {a.re / abs(b.re), a.im / abs(b.re)};
    if (abs(b.re) < abs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    const T ratio = b.im / b.re, scale = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
  }
  friend SF_INLINE bool operator==(Complex a, Complex b) { return (a.re == b.re) & (a.im == b.im); }
  friend SF_INLINE bool operator!=(Complex a, Complex b) { return !(a == b); }
};

SF_BINARY(hypot) SF_BINARY(copysign)

#define SF_COMPLEX(name) template <class T> SF_INLINE Complex<T> name(Complex<T> z)
template <class T> SF_INLINE T abs(Complex<T> z) { return hypot(z.re, z.im); }
template <class T> SF_INLINE Complex<T> div(Complex<T> a, Complex<T> b) { return a / b; }
template <class T> SF_INLINE Complex<T> scaled(Complex<T> z, double by) {
  return {z.re * (T)by, z.im * (T)by};
}
SF_COMPLEX(times_i) { return {-z.im, z.re}; }
SF_COMPLEX(over_i) { return {z.im, -z.re}; }

// An exact zero stays one, however large the factor.
template <class T> SF_INLINE T times(T factor, T x) { return x == 0 ? x : factor * x; }

template <class T> SF_INLINE bool is_infinite(T x) { return abs(x) == (T)infinity(); }
template <class T> SF_INLINE bool is_infinite(Complex<T> z) {
  return is_infinite(z.re) || is_infinite(z.im);
}
template <class T> SF_INLINE bool is_finite(T x) { return abs(x) < (T)infinity(); }

// `size` is an exponential of `power`.
template <class T> SF_INLINE Complex<T> polar(T power, T size, T angle) {
  if (is_infinite(power) && !is_finite(angle)) return {size, size == 0 ? 0 : angle - angle};
  return {size * cos(angle), times(size, sin(angle))};
}
SF_COMPLEX(exp) { return polar(z.re, exp(z.re), z.im); }
SF_COMPLEX(exp2) { return polar(z.re, exp2(z.re), z.im * (T)0.6931471805599453); }
SF_COMPLEX(expm1) {
  const T half = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half * half, times(exp(z.re), sin(z.im))};
}

SF_COMPLEX(log) {
  const T large = max(abs(z.re), abs(z.im)), small = min(abs(z.re), abs(z.im));
  // Near the unit circle, rounding |z| would lose most of its logarithm.
  const bool is_near = large > (T)0.5 && large < 2;
  const T size = is_near ? log1p((large - 1) * (large + 1) + small * small) / 2 : log(abs(z));
  return {z != z ? abs(z) : size, atan2(z.im, z.re)};
}
SF_COMPLEX(log2) { return scaled(log(z), 1.4426950408889634); }
SF_COMPLEX(log10) { return scaled(log(z), 0.4342944819032518); }
SF_COMPLEX(log1p) {
  if (!(abs(z.re) < (T)0.5 && abs(z.im) < (T)0.5)) return log(Complex<T>(1 + z.re, z.im));
  return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}

SF_COMPLEX(sqrt) {
  if (is_infinite(z.im)) return {abs(z.im), z.im};
  const T large = sqrt(abs(z.re) / 2 + abs(scaled(z, 0.5)));
  const T small = large == 0 ? 0 : abs(z.im) / (2 * large);
  return {z.re < 0 ? small : large, copysign(z.re < 0 ? large : small, z.im)};
}
template <class T> SF_INLINE Complex<T> pow(Complex<T> base, Complex<T> exponent) {
  if (exponent == 0) return 1;
  return base == 0 && exponent.re > 0 ? 0 : exp(exponent * log(base));
}

SF_COMPLEX(sinh) {
  if (!is_finite(z.im) && (z.re == 0 || is_infinite(z.re))) return {abs(z.re), z.im - z.im};
  return {sinh(z.re) * cos(z.im), times(cosh(z.re), sin(z.im))};
}
SF_COMPLEX(cosh) {
  if (!is_finite(z.im) && z.re == 0) return {z.im - z.im, 0};
  if (!is_finite(z.im) && is_infinite(z.re)) return {abs(z.re), z.im - z.im};
  return {cosh(z.re) * cos(z.im), times(sinh(z.re), sin(z.im))};
}
SF_COMPLEX(tanh) {
  if (is_infinite(z.re)) return copysign((T)1, z.re);
  if (!is_finite(z.im)) return {times(z.im - z.im, z.re), z.im - z.im};
  if (z.re != z.re) return {z.re, times(z.re, z.im)};
  if (abs(z.re) > 20) return {copysign((T)1, z.re), 2 * sin(2 * z.im) * exp(-2 * abs(z.re))};
  const T s = sinh(z.re), c = cos(z.im), divisor = s * s + c * c;
  return {s * cosh(z.re) / divisor, sin(z.im) * c / divisor};
}
SF_COMPLEX(sin) { return over_i(sinh(times_i(z))); }
SF_COMPLEX(cos) { return cosh(times_i(z)); }
SF_COMPLEX(tan) { return over_i(tanh(times_i(z))); }

// The inverses are in Kahan's forms ("Branch cuts for complex elementary functions", 1987).
SF_COMPLEX(asin) {
  if (is_infinite(z)) return {atan2(z.re, abs(z.im)), copysign((T)infinity(), z.im)};
  if (z.re == 0 && z.im != z.im) return z;
  const Complex<T> a = sqrt(Complex<T>(1 - z.re, -z.im)), b = sqrt(Complex<T>(1 + z.re, z.im));
  return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}
SF_COMPLEX(acos) {
  if (is_infinite(z)) return {atan2(abs(z.im), z.re), -copysign((T)infinity(), z.im)};
  if (z.re == 0 && z.im != z.im) return {(T)1.5707963267948966, z.im};
  const Complex<T> a = sqrt(Complex<T>(1 - z.re, -z.im)), b = sqrt(Complex<T>(1 + z.re, z.im));
  return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}
SF_COMPLEX(acosh) {
  const Complex<T> turned = acos(z);
  return {abs(turned.im), copysign(turned.re, z.im)};
}
SF_COMPLEX(atanh) {
  if (z.im != z.im && (z.re == 0 || is_infinite(z.re))) return {0, z.im};
  if (is_infinite(z)) return {0, copysign((T)1.5707963267948966, z.im)};
  return scaled(log1p(z) - log1p(-z), 0.5);
}
SF_COMPLEX(asinh) { return over_i(asin(times_i(z))); }
SF_COMPLEX(atan) { return over_i(atanh(times_i(z))); }

#ifdef SF_CUDA
template <class T> SF_INLINE void add_to(Complex<T>* target, Complex<T> value) {
  add_to(&target->re, value.re);
  add_to(&target->im, value.im);
}
#endif

}  // namespace sf

typedef sf::Complex<float> complex_float;
typedef sf::Complex<double> complex_double;
