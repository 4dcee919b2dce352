// The maths of Adam and AdamW. Arithmetic is fp32 whatever the tensors hold.
#pragma once

#include "multi_tensor.h"

#if OPDOCK_GPU
#include <opdock/device.h>
#else
#include <opdock/simd.h>
#endif

namespace opdock {

struct Adam {
  // Laid out as opdock.ops.AdamOptions.
  struct Options {
    double lr, beta1, beta2, eps, weight_decay;
    i32 decoupled, amsgrad;
  };

  // exp_avg, exp_avg_sq and, with amsgrad, max_exp_avg_sq.
  static constexpr int kUsualStates = 2, kMostStates = 3;
  OPDOCK_INLINE static int state_count(const Options& o) { return o.amsgrad ? 3 : 2; }

  float beta1, beta2, rest1, rest2, l2, keep, step_size, eps;
  bool coupled;

  // The second bias correction is folded into step_size and eps, which saves a division.
  OPDOCK_INLINE Adam(const Options& o, u32 step) {
    const double root = square_root(1 - whole_power(o.beta2, step));
    beta1 = float(o.beta1), rest1 = float(1 - o.beta1);
    beta2 = float(o.beta2), rest2 = float(1 - o.beta2);
    l2 = float(o.weight_decay), coupled = !o.decoupled && l2 != 0;
    keep = o.decoupled ? float(1 - o.lr * o.weight_decay) : 1.0f;
    step_size = float(o.lr * root / (1 - whole_power(o.beta1, step)));
    eps = float(o.eps * root);
  }

  template <class F>
  OPDOCK_INLINE void update(F& p, F g, F (&state)[kMostStates], int states) const {
    update_moments(p, g, state[0], state[1]);
    F v = state[1];
    if (states == 3) {
      const F most = state[2];
      v = most > v ? most : v;
      v = state[2] = most == most ? v : most;  // a NaN on either side stays, as in torch.maximum
    }
    p = stepped(p, state[0], square_root(v));
  }

  template <class F>
  OPDOCK_INLINE void update_moments(F p, F g, F& m, F& v) const {
    if (coupled) g = g + l2 * p;
    m = beta1 * m + rest1 * g;
    v = beta2 * v + rest2 * g * g;
  }

  template <class F>
  OPDOCK_INLINE F stepped(F p, F m, F root) const {
    return keep * p - step_size * m / (root + eps);
  }
};

}  // namespace opdock
