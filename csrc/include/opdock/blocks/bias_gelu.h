#pragma once

#include "functions.h"

namespace opdock::blocks {

template <bool kByTanh>
struct BiasGelu {
  static constexpr Cut kCut = Cut::into_segments;
  Grid grid;
  Matrix x, bias, out;

  OPDOCK_INLINE Results results() { return {&out}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) OPDOCK_LAMBDA {
      Pack value = at.load(x[r]);
      if (bias) value = value + at.load(bias[0]);
      at.store(out[r], (kByTanh ? tanh_gelu(value) : gelu(value)).value);
    });
  }
};

template <bool kByTanh>
struct BiasGeluBackward {
  static constexpr Cut kCut = Cut::into_segments;
  Grid grid;
  Matrix grad, x, bias, grad_x;
  Matrix bias_sums;  // a row for each part

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) OPDOCK_LAMBDA {
      Pack value = at.load(x[r]);
      if (bias) value = value + at.load(bias[0]);
      value = (kByTanh ? tanh_gelu(value) : gelu(value)).slope * at.load(grad[r]);
      if (bias_sums) row.add_to_part(bias_sums, at, value);
      at.store(grad_x[r], value);
    });
  }
};

}  // namespace opdock::blocks
