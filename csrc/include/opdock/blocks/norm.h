// Layer norm, and RMS norm, which is the same without the centring. The backward pass finds a
// row's statistics again, since it must read that row anyway.
#pragma once

namespace opdock::blocks {

template <bool kCentres>
struct Norm {
  static constexpr Cut kCut = Cut::never;
  Grid grid;
  double eps;
  Matrix x, weight, bias, residual, out, sum;

  OPDOCK_INLINE Results results() { return {&out, &sum}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const Line input = residual ? sum[r] : x[r];
    const float share = 1.0f / float(grid.width);
    Memo memo;
    Pack total = filled(0);
    row.each([&](At at) OPDOCK_LAMBDA {
      Pack value = at.load(x[r]);
      if (residual) value = at.store_sum(input, value, at.load(residual[r]));
      if (row.memo_reaches(at)) memo[at] = value;
      total = kCentres ? total + value : mad(value, value, total);
    });
    const float mean = kCentres ? row.sum(total) * share : 0.0f;
    const auto centred = [&](At at) OPDOCK_LAMBDA {
      return (row.memo_reaches(at) ? memo[at] : at.load(input)) - mean;
    };
    if (kCentres) {
      total = filled(0);
      row.each([&](At at) OPDOCK_LAMBDA {
        const Pack value = at.keep(centred(at), 0);
        total = mad(value, value, total);
      });
    }
    const float scale = 1.0f / square_root(row.sum(total) * share + float(eps));
    row.each([&](At at) OPDOCK_LAMBDA {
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
  static constexpr Cut kCut = Cut::never;
  Grid grid;
  double eps;
  Matrix grad, x, weight, grad_sum, grad_x;
  Matrix weight_sums, bias_sums;  // a row for each part

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const float share = 1.0f / float(grid.width);
    float mean = 0;
    if (kCentres) {
      Pack total = filled(0);
      row.each([&](At at) OPDOCK_LAMBDA { at.prefetch(grad, r), total = total + at.load(x[r]); });
      mean = row.sum(total) * share;
    }
    Pack squares = filled(0), products = filled(0), grads = filled(0);
    row.each([&](At at) OPDOCK_LAMBDA {
      const Pack centred = kCentres ? at.keep(at.load(x[r]) - mean, 0) : at.load(x[r]);
      squares = mad(centred, centred, squares);
      Pack weighted = at.load(grad[r]);
      if (weight) weighted = weighted * at.load(weight[0]);
      products = mad(weighted, centred, products);
      if (kCentres) grads = grads + weighted;
    });
    const float scale = 1.0f / square_root(row.sum(squares) * share + float(eps));
    const float along = row.sum(products) * share * scale;
    const float level = kCentres ? row.sum(grads) * share : 0.0f;
    row.each([&](At at) OPDOCK_LAMBDA {
      at.prefetch(x, r + 1), at.prefetch(grad, r + 1);
      const Pack normal = (at.load(x[r]) - mean) * scale;
      Pack value = at.load(grad[r]);
      if (weight_sums) row.add_to_part(weight_sums, at, value * normal);
      if (bias_sums) row.add_to_part(bias_sums, at, value);
      if (weight) value = value * at.load(weight[0]);
      value = mad(normal, -along, value - level) * scale;
      if (grad_sum) value = value + at.load(grad_sum[r]);
      at.store(grad_x[r], value);
    });
  }
};

}  // namespace opdock::blocks
