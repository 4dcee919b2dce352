// Maths on packs, with no call to a library. The long polynomials are minimax fits.
//
// Each step covers a whole pack, so that a processor has several independent chains to overlap.
#pragma once

#include "../maths.h"
#include "pack.h"

namespace opdock {

// The coefficients start with the constant one.
OPDOCK_INLINE Pack polynomial(const Pack&, float last) { return filled(last); }

template <class... Rest>
OPDOCK_INLINE Pack polynomial(const Pack& x, float first, float second, Rest... rest) {
  return mad(polynomial(x, second, rest...), x, per_thread(first));
}

OPDOCK_INLINE Pack abs(const Pack& x) {
  return map([](Floats z) { return bit_cast<Floats>(bit_cast<Words>(z) & 0x7fffffffu); }, x);
}

OPDOCK_INLINE Pack minus_abs(const Pack& x) {
  return map([](Floats z) { return bit_cast<Floats>(bit_cast<Words>(z) | 0x80000000u); }, x);
}

// A NaN in `a` stays, and one in `b` is ignored. The overloads beat a GPU compiler's own templates.
OPDOCK_INLINE Pack max(const Pack& a, const Pack& b) { return map(Larger{}, a, b); }
OPDOCK_INLINE Pack max(const Pack& a, float b) { return map(Larger{}, a, b); }
OPDOCK_INLINE Pack min(const Pack& a, const Pack& b) { return where_less(b, a, b, a); }
OPDOCK_INLINE Pack min(const Pack& a, float b) { return where_less(b, a, b, a); }

OPDOCK_INLINE Pack sqrt(const Pack& x) {
  return map([](Floats z) { return square_root(z); }, x);
}

// a / b, for b of at least 1.
template <class A>
OPDOCK_INLINE Pack fast_quotient(const A& a, const Pack& b) {
#if OPDOCK_GPU
  return a * map([](float z) { return fast_reciprocal(z); }, b);
#else
  return a / b;
#endif
}

// exp for x of at most 88, or NaN. Results below 2e-38 become 0.
OPDOCK_INLINE Pack fast_exp(const Pack& x) {
#if OPDOCK_GPU
  const Pack power = x * 1.44269504f, near = map([](float z) { return fast_exp2(z); }, power);
  const Pack rest = mad(power, 1.90465432e-9f, mad(power, -0.693147182f, x));  // what `power` lost to rounding
  return where_less(x, -87.0f, 0.0f, mad(near, rest, near));
#else
  // Adding 1.5 * 2^23 rounds to a whole number, and adding 127 makes that an exponent field.
  constexpr float kShift = 12582912.0f + 127.0f;
  const Pack shifted = mad(x, 1.44269504f, kShift), power = shifted - kShift;
  const Pack rest = mad(power, 2.12194440e-4f, mad(power, -0.693359375f, x));  // ln 2, in two parts
  const Pack two_to_power =
      map([](Floats z) { return bit_cast<Floats>(bit_cast<Words>(z) << 23); }, shifted);
  const Pack near_one = polynomial(rest, 1.0f, 0.999999707f, 0.499991495f, 0.166676362f,
                                   0.0418979366f, 0.00829031584f);
  return where_less(x, -87.0f, 0.0f, near_one * two_to_power);
#endif
}

// Above 88 it is e * exp(x - 1), which overflows where exp does.
OPDOCK_INLINE Pack exp(const Pack& x) {
  return fast_exp(where_less(x, 88.0f, x, min(x, 89.0f) - 1.0f)) * where_less(x, 88.0f, 1.0f, 2.71828183f);
}

OPDOCK_INLINE Pack log(const Pack& x) {
  // x = m * 2^power, with m between the roots of 1/2 and 2. A subnormal is scaled up first.
  constexpr u32 kRootHalf = 0x3f3504f3u, kOffset = 0x3f800000u - kRootHalf;
  const Pack normal = where_less(x, 0x1p-126f, x * 0x1p23f, x);
  const Pack m = map([](Floats z) { return bit_cast<Floats>(((bit_cast<Words>(z) + kOffset) & 0x7fffffu) + kRootHalf); },
                     normal);
  const Pack field = map([](Floats z) { return bit_cast<Floats>((bit_cast<Words>(z) + kOffset) >> 23 | 0x4b000000u); },
                         normal);
  const Pack power = field - where_less(x, 0x1p-126f, 0x1p23f + 150, 0x1p23f + 127);
  // log m = 2 atanh s.
  const Pack s = (m - 1.0f) / (m + 1.0f);
  const Pack finite = mad(power, 0.693147181f, s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9));
  return where_less(x, INFINITY, where_less(0.0f, x, finite, where_less(x, 0.0f, NAN, -INFINITY)), x);
}

// Taylor's series near 0, where 1 - t would lose digits.
OPDOCK_INLINE Pack tanh(const Pack& x) {
  const Pack t = fast_exp(minus_abs(x) * 2.0f), far = fast_quotient(1.0f - t, 1.0f + t);
  const Pack near = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835, -1382.0f / 155925);
  return where_less(abs(x), 0.4f, near, where_less(x, 0.0f, -far, far));
}

// A function's value and its derivative. The compiler drops whichever is not used.
struct Curve {
  Pack value, slope;
};

OPDOCK_INLINE Curve sigmoid(const Pack& x) {
  const Pack small = fast_exp(minus_abs(x));
  const Pack upper = fast_quotient(1.0f, small + 1.0f), lower = small * upper;
  return {where_less(x, 0.0f, lower, upper), lower * upper};
}

OPDOCK_INLINE Curve normal_cdf(const Pack& x) {
  const Pack t = fast_quotient(1.0f, mad(minus_abs(x), -0.3f, 1.0f));
  const Pack bell = fast_exp(x * x * -0.5f);
  const Pack ratio = polynomial(t, 0.119624548f, 0.120826203f, 0.0994657454f, 0.130030405f,
                                -0.056445974f, 0.209341973f, -0.1589312f, 0.0360882392f);
  const Pack tail = bell * t * ratio;  // its relative error is 1.2e-7, however small it is
  return {where_less(x, 0.0f, tail, 1.0f - tail), bell * 0.398942280f};
}

OPDOCK_INLINE Curve times_x(const Pack& x, const Curve& gate) {
  return {x * gate.value, mad(x, gate.slope, gate.value)};
}

OPDOCK_INLINE Curve silu(const Pack& x) { return times_x(x, sigmoid(x)); }

OPDOCK_INLINE Curve gelu(const Pack& x) { return times_x(x, normal_cdf(x)); }

// (1 + tanh u) / 2 is sigmoid(2u).
OPDOCK_INLINE Curve tanh_gelu(const Pack& x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const Curve gate = sigmoid(x * polynomial(x * x, kLinear, kCubic));
  return times_x(x, {gate.value, gate.slope * polynomial(x * x, kLinear, 3 * kCubic)});
}

}  // namespace opdock
