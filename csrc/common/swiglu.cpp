// silu(gate) * up.
#define OPDOCK_LONG_ROWS
#include <opdock/rows.h>

OPDOCK_REVISION(1)

using namespace opdock;

struct Swiglu {
  static constexpr bool kSplitsRows = true;
  Matrix gate, up, out;

  static constexpr Budget kBudget{0, 0, 256, 4};

  OPDOCK_INLINE Results results() { return {&out}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(gate, up, out);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) {
      const Pack activated = silu(at.load(gate[r])).value;
      at.store(out[r], activated * at.load(up[r]));
    });
  }
};

struct SwigluBackward {
  static constexpr bool kSplitsRows = true;
  Matrix grad, gate, up, grad_gate, grad_up;

  static constexpr Budget kBudget{0, 0, 256, 4};

  OPDOCK_INLINE Results results() { return {&grad_gate, &grad_up}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(gate, up, grad, grad_gate, grad_up);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) {
      const Curve activated = silu(at.load(gate[r]));
      const Pack incoming = at.load(grad[r]);
      at.store(grad_gate[r], incoming * activated.slope * at.load(up[r]));  // first, so that no load follows a store
      at.store(grad_up[r], incoming * activated.value);
    });
  }
};

OPDOCK_ROWS(opdock_swiglu, Swiglu)
OPDOCK_ROWS(opdock_swiglu_backward, SwigluBackward)
