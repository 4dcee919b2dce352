// softmax(x * scale + mask). A row that is wholly masked gives zeros.
#include <opdock/rows.h>

OPDOCK_REVISION(1)

using namespace opdock;

struct Softmax {
  double scale;
  i64 causal;
  Nest nest;  // its inner dimension is the queries
  Strided mask;
  Matrix x, out;

  static constexpr Budget kBudget{4, 4, 512, 1};

  OPDOCK_INLINE Results results() { return {&out}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(x, out);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const Place place = nest.place_of(r);
    const Line flags = mask[place];
    const i64 seen = causal ? row.width - (nest.inner - 1 - place.inner) : row.width;  // visible keys
    const auto xs = row.keep(x[r], seen);
    const auto scores = [&](At at) {
      Pack value = at.load(xs) * float(scale);
      if (flags.dtype == kBool) value = at.masked_fill(flags, value, -INFINITY);
      else if (mask) value = value + at.load(flags);
      return at.fill_tail(value, -INFINITY, seen);
    };

    RowCache cache;
    Pack most = filled(-INFINITY);
    row.each_before(seen, [&](At at) {
      const Pack value = scores(at);
      if (row.caches(at)) cache[at] = value;
      most = max(most, value);
    });
    const float largest = row.max(most), top = largest == -INFINITY ? 0.0f : largest;

    Pack total = filled(0);
    row.each_before(seen, [&](At at) {
      at.prefetch(x, r + 1);
      const Pack value = fast_exp((row.caches(at) ? cache[at] : scores(at)) - top);
      if (row.caches(at)) cache[at] = value;
      total = total + value;
    });
    const float sum = row.sum(total), inverse_sum = sum == 0 ? 0.0f : 1.0f / sum;
    row.each([&](At at) {
      Pack value = filled(0);
      if (at.column < seen) value = row.caches(at) ? cache[at] : fast_exp(scores(at) - top);
      at.store(out[r], value * inverse_sum);
    });
  }
};

struct SoftmaxBackward {
  double scale;
  Matrix grad, out, grad_x;

  static constexpr Budget kBudget{4, 4, 512, 1};

  OPDOCK_INLINE Results results() { return {&grad_x}; }

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(out, grad, grad_x);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index;
    const auto gs = row.keep(grad[r]), outs = row.keep(out[r]);
    Pack total = filled(0);
    row.each([&](At at) { total = mad(at.load(gs), at.load(outs), total); });
    const float dot = row.sum(total);
    row.each([&](At at) {
      at.prefetch(grad, r + 1), at.prefetch(out, r + 1);
      at.store(grad_x[r], (at.load(gs) - dot) * at.load(outs) * float(scale));
    });
  }
};

OPDOCK_ROWS(opdock_scaled_masked_softmax, Softmax)
OPDOCK_ROWS(opdock_scaled_masked_softmax_backward, SoftmaxBackward)
