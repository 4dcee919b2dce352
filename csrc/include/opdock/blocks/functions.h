// exp and the activations, with no call to a maths library. The polynomials are minimax fits.
//
// They go a whole pack at each step, so that a processor has several chains of work to overlap.
#pragma once

namespace opdock::blocks {

OPDOCK_INLINE Pack polynomial(const Pack&, float last) { return filled(last); }

template <class... Rest>
OPDOCK_INLINE Pack polynomial(const Pack& x, float first, float second, Rest... rest) {
  return mad(polynomial(x, second, rest...), x, per_thread(first));
}

OPDOCK_INLINE Pack minus_size(const Pack& x) {
  return map([](Floats z) { return bit_cast<Floats>(bit_cast<Words>(z) | 0x80000000u); }, x);
}

OPDOCK_INLINE Pack reciprocal(const Pack& x) {
  return map([](Floats z) { return 1.0f / z; }, x);
}

// `below` where x is less than the limit, and `otherwise` elsewhere, NaN included.
OPDOCK_INLINE Pack choose(const Pack& x, float limit, const Pack& below, const Pack& otherwise) {
  const auto pick = [](Floats z, Floats bar, Floats a, Floats b) { return z < bar ? a : b; };
  return map(pick, x, limit, below, otherwise);
}

// For x of at most 0, or NaN. The fit is good to 1e-7. Results below 2e-38 become 0.
OPDOCK_INLINE Pack exp_to_one(const Pack& x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and adding 127 makes that an exponent field.
  constexpr float kShift = 12582912.0f + 127.0f;
  const Pack shifted = mad(x, 1.44269504f, kShift), power = shifted - kShift;
  const Pack rest = mad(power, 2.12194440e-4f, mad(power, -0.693359375f, x));  // ln 2, split
  const Pack two_to_power =
      map([](Floats z) { return bit_cast<Floats>(bit_cast<Words>(z) << 23); }, shifted);
  const Pack near_one = polynomial(rest, 1.0f, 0.999999707f, 0.499991495f, 0.166676362f,
                                   0.0418979366f, 0.00829031584f);
  return choose(x, -87.0f, filled(0), near_one * two_to_power);
}

// A function's value and its derivative. The compiler drops whichever is not used.
struct Curve {
  Pack value, slope;
};

OPDOCK_INLINE Curve sigmoid(const Pack& x) {
  const Pack small = exp_to_one(minus_size(x));
  const Pack upper = reciprocal(small + 1.0f), lower = small * upper;
  return {choose(x, 0, lower, upper), lower * upper};
}

OPDOCK_INLINE Curve normal_distribution(const Pack& x) {
  const Pack t = reciprocal(mad(minus_size(x), -0.3f, 1.0f));
  const Pack bell = exp_to_one(x * x * -0.5f);
  const Pack ratio = polynomial(t, 0.119624548f, 0.120826203f, 0.0994657454f, 0.130030405f,
                                -0.056445974f, 0.209341973f, -0.1589312f, 0.0360882392f);
  const Pack tail = bell * t * ratio;  // the fit is good to 1.2e-7 of the tail, however thin
  return {choose(x, 0, tail, filled(1) - tail), bell * 0.398942280f};
}

OPDOCK_INLINE Curve times_x(const Pack& x, const Curve& gate) {
  return {x * gate.value, mad(x, gate.slope, gate.value)};
}

OPDOCK_INLINE Curve silu(const Pack& x) { return times_x(x, sigmoid(x)); }

OPDOCK_INLINE Curve gelu(const Pack& x) { return times_x(x, normal_distribution(x)); }

// (1 + tanh u) / 2 is sigmoid(2u).
OPDOCK_INLINE Curve tanh_gelu(const Pack& x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const Curve gate = sigmoid(x * polynomial(x * x, kLinear, kCubic));
  return times_x(x, {gate.value, gate.slope * polynomial(x * x, kLinear, 3 * kCubic)});
}

}  // namespace opdock::blocks
