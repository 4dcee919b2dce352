// gelu(x + bias), exact or by tanh.
#define OPDOCK_LONG_ROWS
#include <opdock/rows.h>

OPDOCK_REVISION(1)

using namespace opdock;

template <bool kByTanh>
struct BiasGelu {
  static constexpr bool kSplitsRows = true;
  Matrix x, bias, out;

  static constexpr Budget kBudget{0, 0, 256, 4};

  OPDOCK_INLINE Results results() { return {&out}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, out), tensors.others(bias);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    row.each([&](At at) {
      Pack value = at.load(x[r]);
      if (bias) value = value + at.load(bias[0]);
      at.store(out[r], (kByTanh ? tanh_gelu(value) : gelu(value)).value);
    });
  }
};

template <bool kByTanh>
struct BiasGeluBackward {
  static constexpr bool kSplitsRows = true;
  Matrix grad, x, bias, grad_x;
  Matrix bias_sums;  // column sums, with a row for each part

  static constexpr Budget kBudget{1, 1};

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, grad, grad_x), tensors.others(bias), tensors.column_sums(bias_sums);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const auto xs = row.keep(x[r]), gs = row.keep(grad[r]);
    row.each([&](At at) {
      Pack value = at.load(xs);
      if (bias) value = value + at.load(bias[0]);
      value = (kByTanh ? tanh_gelu(value) : gelu(value)).slope * at.load(gs);
      if (bias_sums) row.add_to_column_sums(bias_sums, at, value);
      at.store(grad_x[r], value);
    });
  }
};

OPDOCK_ROWS(opdock_bias_gelu, BiasGelu<false>)
OPDOCK_ROWS(opdock_bias_gelu_backward, BiasGeluBackward<false>)
OPDOCK_ROWS(opdock_bias_gelu_tanh, BiasGelu<true>)
OPDOCK_ROWS(opdock_bias_gelu_tanh_backward, BiasGeluBackward<true>)
