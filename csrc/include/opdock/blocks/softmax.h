#pragma once

#include "functions.h"

namespace opdock::blocks {

struct Softmax {
  static constexpr Cut kCut = Cut::never;
  Grid grid;
  double scale;
  i64 causal;
  Nest nest;  // its inner dimension is the queries
  Strided mask;
  Matrix x, out;

  OPDOCK_INLINE Results results() { return {&out}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const Place place = nest.place_of(r);
    const Line flags = mask[place];
    const i64 seen = causal ? grid.width - (nest.inner - 1 - place.inner) : grid.width;
    const auto scores = [&](At at) OPDOCK_LAMBDA {
      Pack value = at.load(x[r]) * float(scale);
      if (flags.dtype == kBool) value = at.unless(flags, value, -infinity());
      else if (mask) value = value + at.load(flags);
      return at.keep(value, -infinity(), seen);
    };

    Memo memo;
    Pack most = filled(-infinity());
    row.each_before(seen, [&](At at) OPDOCK_LAMBDA {
      const Pack value = scores(at);
      if (row.memo_reaches(at)) memo[at] = value;
      most = map(Larger{}, most, value);
    });
    const float largest = row.largest(most), top = largest == -infinity() ? 0.0f : largest;

    Pack total = filled(0);
    row.each_before(seen, [&](At at) OPDOCK_LAMBDA {
      at.prefetch(x, r + 1);
      const Pack value = exp_to_one((row.memo_reaches(at) ? memo[at] : scores(at)) - top);
      if (row.memo_reaches(at)) memo[at] = value;
      total = total + value;
    });
    const float sum = row.sum(total), share = sum == 0 ? 0.0f : 1.0f / sum;
    row.each([&](At at) OPDOCK_LAMBDA {
      Pack value = filled(0);
      if (at.column < seen) value = row.memo_reaches(at) ? memo[at] : exp_to_one(scores(at) - top);
      at.store(out[r], value * share);
    });
  }
};

struct SoftmaxBackward {
  static constexpr Cut kCut = Cut::never;
  Grid grid;
  double scale;
  Matrix grad, out, grad_x;

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    Pack total = filled(0);
    row.each([&](At at) OPDOCK_LAMBDA { total = mad(at.load(grad[r]), at.load(out[r]), total); });
    const float level = row.sum(total);
    row.each([&](At at) OPDOCK_LAMBDA {
      at.prefetch(grad, r + 1), at.prefetch(out, r + 1);
      at.store(grad_x[r], (at.load(grad[r]) - level) * at.load(out[r]) * float(scale));
    });
  }
};

}  // namespace opdock::blocks
