// The cross-entropy of some rows of logits, which it replaces with their gradient.
#include <opdock/rows.h>

OPDOCK_REVISION(1)

using namespace opdock;

struct CrossEntropy {
  double smoothing, softcap;  // each is 0 if unused
  i64 ignore_index, writes_gradient;
  const i64* labels;
  const float* scales;  // of each row's gradient, or null for 1
  Matrix logits, bias;
  float* losses;

  template <class Tensors>
  OPDOCK_INLINE void describe(Tensors& tensors) {
    tensors.alike(logits), tensors.others(bias);
  }

  OPDOCK_INLINE void operator()(const Row& row) const {
    const i64 r = row.index, label = labels[r];
    const Line line = logits[r];
    const float cap = float(softcap), inverse_cap = cap ? 1 / cap : 0, spread = float(smoothing);
    const auto scores = [&](At at) {
      const Pack raw = bias ? at.load(line) + at.load(bias[0]) : at.load(line);
      return cap ? tanh(raw * inverse_cap) * cap : raw;
    };
    const auto has_label = [&](At at) { return u64(label - at.column) < u64(at.count); };

    Pack all = filled(0), total = filled(0);
#if OPDOCK_GPU  // whose caches do not hold the row, so the total is rescaled as the maximum grows
    float most = -0x1.fffffep127f;  // the least float, since -inf less -inf is NaN
    row.each([&](At at) {
      const Pack score = scores(at);
      const float before = most;
      most = fold(max(filled(most), at.fill_tail(score, -INFINITY)), Larger{});
      total = mad(total, fast_exp(filled(before - most)), at.fill_tail(fast_exp(score - most), 0));
      if (spread) all.vectors[0] += fold(at.fill_tail(score, 0), Add{});
    });
    const float top = row.max(filled(most));
    total *= fast_exp(filled(most - top));
#else
    Pack most = filled(-INFINITY);
    row.each([&](At at) {
      const Pack score = scores(at);
      most = max(most, at.fill_tail(score, -INFINITY));
      if (spread) all += at.fill_tail(score, 0);
    });
    const float top = row.max(most);
    row.each([&](At at) { total += at.fill_tail(fast_exp(scores(at) - top), 0); });
#endif
    const float mean = spread ? row.sum(all) / float(row.width) : top;
    const float sum = row.sum(total);
    // Not `logf`, which would need libm. `max` may drop a NaN, and the difference restores it.
    const float log_sum = row.max(log(filled(sum))) + (sum - sum);
    // The leader reads the label's logit. The sum keeps the others from overwriting it until then.
    const At labelled{label, row.is_leader() && u64(label) < u64(row.width)};
    const float own = row.sum(labelled.fill_tail(scores(labelled), 0));
    const bool is_ignored = label == ignore_index;
    if (row.is_leader()) {
      const float loss = log_sum + (1 - spread) * (top - own) + spread * (top - mean);
      losses[r] = is_ignored ? 0.0f : u64(label) < u64(row.width) ? loss : NAN;
    }
    if (!writes_gradient) return;

    const float scale = is_ignored ? 0.0f : scales ? scales[r] : 1.0f;
    const float inverse_sum = 1 / sum, floor = spread / float(row.width);
    row.each([&](At at) {
      const Pack score = scores(at);
      Pack gradient = fast_exp(score - top) * inverse_sum - floor;
      if (has_label(at)) gradient -= at.one_hot(label) * (1 - spread);
      if (cap) gradient *= 1.0f - (score * inverse_cap) * (score * inverse_cap);
      at.store(line, gradient * scale);
    });
  }
};

OPDOCK_ROWS(opdock_linear_cross_entropy, CrossEntropy)
