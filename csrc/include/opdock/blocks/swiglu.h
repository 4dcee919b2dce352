#pragma once

#include "functions.h"

namespace opdock::blocks {

struct Swiglu {
  static constexpr Cut kCut = Cut::into_segments;
  Grid grid;
  Matrix gate, up, out;

  OPDOCK_INLINE Results results() { return {&out}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) OPDOCK_LAMBDA {
      const Pack opened = silu(at.load(gate[r])).value;
      at.store(out[r], opened * at.load(up[r]));
    });
  }
};

struct SwigluBackward {
  static constexpr Cut kCut = Cut::into_segments;
  Grid grid;
  Matrix grad, gate, up, grad_gate, grad_up;

  OPDOCK_INLINE Results results() { return {&grad_gate, &grad_up}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) OPDOCK_LAMBDA {
      const Curve opened = silu(at.load(gate[r]));
      const Pack incoming = at.load(grad[r]);
      at.store(grad_up[r], incoming * opened.value);
      at.store(grad_gate[r], incoming * opened.slope * at.load(up[r]));
    });
  }
};

}  // namespace opdock::blocks
