// Layer norm, and RMS norm, which is the same without the centring. The backward pass computes a
// row's statistics again, since it must read that row anyway.
#pragma once

#include <opdock/rows.h>

namespace opdock {

template <bool kCentres>
struct Norm {
  double eps;
  Matrix x, weight, bias, residual, out, sum;

  static constexpr Budget kBudget{4, 2, 512, 1};

  OPDOCK_INLINE Results results() { return {&out, &sum}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, residual, out, sum), tensors.others(weight, bias);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const Line input = residual ? sum[r] : x[r];
    const auto xs = row.keep(x[r]), residuals = row.keep(residual[r]);
    RowCache cache;
    Pack total = filled(0);
    row.each([&](At at) {
      Pack value = at.load(xs);
      if (residual) value = at.store_sum(input, value, at.load(residuals));
      if (row.caches(at)) cache[at] = value;
      total = kCentres ? total + value : mad(value, value, total);
    });
    const float inverse_width = 1.0f / float(row.width);
    const float mean = kCentres ? row.sum(total) * inverse_width : 0.0f;
    const auto centred = [&](At at) {
      return (row.caches(at) ? cache[at] : at.load(input)) - mean;
    };
    if (kCentres) {
      total = filled(0);
      row.each([&](At at) {
        const Pack value = at.fill_tail(centred(at), 0);
        total = mad(value, value, total);
      });
    }
    const float scale = 1.0f / square_root(row.sum(total) * inverse_width + float(eps));
    row.each([&](At at) {
      at.prefetch(x, r + 1), at.prefetch(residual, r + 1);
      Pack value = centred(at) * scale;
      if (weight) value = value * at.load(weight[0]);
      if (bias) value = value + at.load(bias[0]);
      at.store(out[r], value);
    });
  }
};

template <bool kCentres>
struct NormBackward {
  double eps;
  Matrix grad, x, weight, grad_sum, grad_x;
  Matrix weight_sums, bias_sums;  // column sums, with a row for each part

  static constexpr Budget kBudget{kCentres ? 2 : 4, 2, 512, 1};

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, grad, grad_sum, grad_x), tensors.others(weight), tensors.column_sums(weight_sums, bias_sums);
    tensors.require(kCentres || !bias_sums);  // RMS norm's fast forms have no registers for them
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const auto xs = row.keep(x[r]), gs = row.keep(grad[r]);
    float mean = 0;
    if (kCentres) {
      Pack total = filled(0);
      row.each([&](At at) { at.prefetch(grad, r), total = total + at.load(xs); });
      mean = row.sum(total) * (1.0f / float(row.width));
    }
    Pack squares = filled(0), products = filled(0), grads = filled(0);
    row.each([&](At at) {
      const Pack centred = kCentres ? at.fill_tail(at.load(xs) - mean, 0) : at.load(xs);
      squares = mad(centred, centred, squares);
      Pack weighted = at.load(gs);
      if (weight) weighted = weighted * at.load(weight[0]);
      products = mad(weighted, centred, products);
      if (kCentres) grads = grads + weighted;
    });
    const float inverse_width = 1.0f / float(row.width);
    const float scale = 1.0f / square_root(row.sum(squares) * inverse_width + float(eps));
    const float mean_product = row.sum(products) * inverse_width * scale;
    const float mean_grad = kCentres ? row.sum(grads) * inverse_width : 0.0f;
    row.each([&](At at) {
      at.prefetch(x, r + 1), at.prefetch(grad, r + 1);
      const Pack normal = (at.load(xs) - mean) * scale;
      Pack value = at.load(gs);
      if (weight_sums) row.add_to_column_sums(weight_sums, at, value * normal);
      if ((kCentres || !row.is_aligned) && bias_sums) row.add_to_column_sums(bias_sums, at, value);
      if (weight) value = value * at.load(weight[0]);
      value = mad(normal, -mean_product, value - mean_grad) * scale;
      if (grad_sum) value = value + at.load(grad_sum[r]);
      at.store(grad_x[r], value);
    });
  }
};

}  // namespace opdock
