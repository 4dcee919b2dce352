// Attention in tiles, as in FlashAttention: the forward pass keeps a running softmax, and the
// backward pass computes the weights again from each query's log-sum-exp. All arithmetic is in fp32.
#include "attention/masks.h"

OPDOCK_REVISION(1)

using namespace opdock;
using namespace opdock::attention;

namespace {

// Scratch memory for `count` threads.
struct Workers {
  float* memory;
  i64 count, floats_each;

  // Each calls work(scratch, item) for whichever item is next.
  template <class Work>
  void share(const Threads& threads, i64 items, const Work& work) const {
    i64 next = 0;
    parallel_for(threads, least(count, items), 1, [&](i64 worker, i64) {
      for (i64 item; (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < items;)
        work(Scratch{memory + worker * floats_each}, item);
    });
  }
};

struct Forward {
  Problem problem;
  Workers workers;
  Strided out;
  float* log_sums;
};

// `parts` workers share a key head's queries. Each writes its own gradients of k and v, whose first
// dimension is therefore parts * batches.
struct Backward {
  Problem problem;
  Workers workers;
  i64 parts;
  Strided grad, out;
  const float* log_sums;
  Strided grad_q, grad_k, grad_v;
};

constexpr float kLowest = -0x1.fffffep127f;

// Turns scores into weights, relative to each query's new maximum. Returns the factor that brings
// earlier sums to that maximum.
template <bool kDrops>
__attribute__((noinline, flatten)) Pack online_softmax(float* scores, i64 seen, float* maxima, float* sums, const Dropout& dropout, i64 strip) {
  const Pack before = get_for_queries(maxima);
  Pack highest = before, sum = filled(0);
  for (i64 key = 0; key < seen; key += kRowsInPack) highest = max(highest, get_pack(scores + key * kStrip));
  highest = join_rows(highest, Larger{});
  for (i64 key = 0; key < seen; key += kRowsInPack) {
    const Pack weights = fast_exp(get_pack(scores + key * kStrip) - highest);
    sum += weights;
    put_pack(scores + key * kStrip, kDrops ? only(dropout.kept(strip, key), weights) : weights);
  }
  const Pack factor = fast_exp(before - highest);
  put_for_queries(maxima, highest);
  put_for_queries(sums, mad(get_for_queries(sums), factor, join_rows(sum, Add{})));
  return factor;
}

void forward_tile(const Forward& a, Scratch scratch, const Queries& queries) {
  const Problem& p = a.problem;
  const Head k(p.k, queries.batch, queries.head / p.group(), p.size);
  const Head v(p.v, queries.batch, queries.head / p.group(), p.value_size);
  const Transposed q_tile(scratch, p.size), out_tile(scratch, p.value_size);
  const Gathered k_tile(scratch, p.size), v_tile(scratch, p.value_size);
  float *const scores = scratch.take(kKeys * kStrip), *const maxima = scratch.take(kQueries), *const sums = scratch.take(kQueries);

  q_tile.read(Head(p.q, queries.batch, queries.head, p.size), queries.first, queries.count, float(p.scale));
  clear(out_tile.data, padded(queries.count) * out_tile.size);
  for (int i = 0; i < kQueries; ++i) maxima[i] = kLowest, sums[i] = 0;
  Dropout dropout(p);
  dropout.set_queries(queries.index(p));

  for (Keys keys(p, queries); keys.advance();) {
    k_tile.read(k, keys.rows, keys.count), v_tile.read(v, keys.rows, keys.count);
    dropout.set_keys(keys);
    for (i64 strip = 0; strip < queries.count; strip += kStrip) {
      const i64 seen = keys.seen_by(queries.first + strip + kStrip - 1);
      if (!seen) continue;
      multiply(scores, k_tile.as_it_is(), q_tile.strip(strip), seen, p.size);
      mask_scores(scores, keys, seen, queries.first + strip);
      const Pack factor = (dropout ? online_softmax<true> : online_softmax<false>)(scores, seen, maxima + strip, sums + strip, dropout, strip);
      float* const out = out_tile.strip(strip);
      for (i64 i = 0; i < out_tile.size * kStrip; i += kPack) put_pack(out + i, get_pack(out + i) * factor);
      add_product(out, v_tile.transposed(), scores, p.value_size, seen);
    }
  }

  // A query with no key has a sum of 0, and any other of at least 1.
  for (int i = 0; i < kQueries; i += kPack) {
    const Pack sum = get_pack(sums + i);
    put_pack(maxima + i, where_less(sum, 0.5f, 0.0f, get_pack(maxima + i) + log(sum)));
    put_pack(sums + i, where_less(sum, 0.5f, 0.0f, p.kept_weight() / sum));
  }
  out_tile.write(Head(a.out, queries.batch, queries.head, p.value_size), queries.first, queries.count, sums);
  __builtin_memcpy(a.log_sums + queries.index(p), maxima, queries.count * sizeof(float));
}

// A tile's weights after dropout, and its scores' gradients. Each is [kKeys][kQueries].
struct Factors {
  float *weights, *grads;
};

OPDOCK_INLINE void put_rows(float* to, const Pack& pack) {
  OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k) put(to + k / 2 * kQueries + k % 2 * kLanes, pack.vectors[k]);
}

// Turns the gradients of a strip's weights into those of its scores, and fills its columns of `factors`.
template <bool kDrops>
__attribute__((noinline, flatten)) void differentiate(const float* scores, float* grads, Factors factors, i64 seen, i64 keys,
                                                      const float* log_sums, const float* dots, const Dropout& dropout, i64 strip) {
  const Pack log_sum = get_for_queries(log_sums + strip), dot = get_for_queries(dots + strip);
  i64 key = 0;
  for (; key < seen; key += kRowsInPack) {
    const Pack weights = fast_exp(get_pack(scores + key * kStrip) - log_sum);
    const Pack kept = kDrops ? only(dropout.kept(strip, key), weights) : weights;
    const Pack grad = kept * get_pack(grads + key * kStrip) - weights * dot;
    put_pack(grads + key * kStrip, grad);
    put_rows(factors.weights + key * kQueries + strip, kept), put_rows(factors.grads + key * kQueries + strip, grad);
  }
  for (key = seen; key < keys; ++key)
    put_for_queries(factors.weights + key * kQueries + strip, filled(0)), put_for_queries(factors.grads + key * kQueries + strip, filled(0));
}

// Adds left[keys][queries] * right[queries][size] to the keys' rows, a run of neighbours at a time.
void add_to_keys(const Strips& sums, const Keys& keys, const float* left, const Strips& right, i64 size, const Queries& queries) {
  constexpr i64 kShortRun = 12;
  const i64 seen_by_all = keys.seen_by(queries.first);
  for (i64 begin = 0, end; begin < keys.count; begin = end) {
    // Under the causal mask, a short run can leave out the queries before its first key.
    const bool is_late = begin >= seen_by_all;
    const i64 last = begin + 1 >= seen_by_all ? least(keys.count, begin + kShortRun) : seen_by_all;
    const i64 skipped = is_late ? keys.rows[begin] - queries.first : 0;
    for (end = begin + 1; end < last && keys.rows[end] == keys.rows[end - 1] + 1;) ++end;
    for (i64 column = 0; column < size; column += kStrip)
      add_product(sums.at(keys.rows[begin], column), {left + begin * kQueries + skipped, kQueries, 1}, right.at(skipped, column),
                  end - begin, queries.count - skipped);
  }
}

void backward_tile(const Backward& a, Scratch scratch, const Queries& queries, const Strips& grad_k, const Strips& grad_v) {
  const Problem& p = a.problem;
  const Head q(p.q, queries.batch, queries.head, p.size);
  const Head k(p.k, queries.batch, queries.head / p.group(), p.size);
  const Head v(p.v, queries.batch, queries.head / p.group(), p.value_size);
  const Head grad(a.grad, queries.batch, queries.head, p.value_size), out(a.out, queries.batch, queries.head, p.value_size);
  const Transposed q_tile(scratch, p.size), grad_q_tile(scratch, p.size), grad_tile(scratch, p.value_size);
  const Strips q_rows(scratch, kQueries, p.size), grad_rows(scratch, kQueries, p.value_size);
  const Gathered k_tile(scratch, p.size), v_tile(scratch, p.value_size);
  float *const scores = scratch.take(kKeys * kStrip), *const grads = scratch.take(kKeys * kStrip);
  const Factors factors{scratch.take(kKeys * kQueries), scratch.take(kKeys * kQueries)};
  float *const log_sums = scratch.take(kQueries), *const dots = scratch.take(kQueries);

  q_tile.read(q, queries.first, queries.count, float(p.scale));
  q_rows.read(q, queries.first, queries.count, float(p.scale));
  grad_tile.read(grad, queries.first, queries.count, p.kept_weight());
  grad_rows.read(grad, queries.first, queries.count, p.kept_weight());
  clear(grad_q_tile.data, padded(queries.count) * grad_q_tile.size);
  clear(log_sums, kQueries), clear(dots, kQueries);
  for (i64 i = 0, row = queries.first; i < queries.count; ++i, ++row) {
    out.prefetch(row + 8);
    Floats dot{};
    for (i64 column = 0; column < p.value_size; column += kLanes) dot = multiply_add(grad.read(row, column), out.read(row, column), dot);
    dots[i] = across_lanes(dot, Add{});
    log_sums[i] = a.log_sums[queries.index(p) + i];
  }
  Dropout dropout(p);
  dropout.set_queries(queries.index(p));

  for (Keys keys(p, queries); keys.advance();) {
    k_tile.read(k, keys.rows, keys.count), v_tile.read(v, keys.rows, keys.count);
    dropout.set_keys(keys);
    for (i64 strip = 0; strip < queries.count; strip += kStrip) {
      const i64 seen = keys.seen_by(queries.first + strip + kStrip - 1);
      if (!seen) continue;
      multiply(scores, k_tile.as_it_is(), q_tile.strip(strip), seen, p.size);
      multiply(grads, v_tile.as_it_is(), grad_tile.strip(strip), seen, p.value_size);
      mask_scores(scores, keys, seen, queries.first + strip);
      (dropout ? differentiate<true> : differentiate<false>)(scores, grads, factors, seen, keys.count, log_sums, dots, dropout, strip);
      add_product(grad_q_tile.strip(strip), k_tile.transposed(), grads, p.size, seen);
    }
    add_to_keys(grad_v, keys, factors.weights, grad_rows, p.value_size, queries);
    add_to_keys(grad_k, keys, factors.grads, q_rows, p.size, queries);
  }

  float* const scales = dots;
  for (int i = 0; i < kQueries; ++i) scales[i] = float(p.scale);
  grad_q_tile.write(Head(a.grad_q, queries.batch, queries.head, p.size), queries.first, queries.count, scales);
}

void backward_part(const Backward& a, Scratch scratch, i64 batch, i64 key_head, i64 part) {
  const Problem& p = a.problem;
  const Strips grad_k(scratch, p.keys, p.size), grad_v(scratch, p.keys, p.value_size);
  clear(grad_k.data, scratch.next - grad_k.data);
  // Parts take tiles in turn, since later queries see more keys.
  for (i64 tile = part; tile < p.tiles() * p.group(); tile += a.parts) {
    const Queries queries(p, batch, key_head * p.group() + tile % p.group(), tile / p.group());
    if (queries.count > 0) backward_tile(a, scratch, queries, grad_k, grad_v);
  }
  grad_k.write(Head(a.grad_k, part * p.batches + batch, key_head, p.size));
  grad_v.write(Head(a.grad_v, part * p.batches + batch, key_head, p.value_size));
}

}  // namespace

OPDOCK_SIGNATURE("rows", opdock_attention, Forward)
OPDOCK_EXPORT void opdock_attention(const Threads* threads, const RowsLaunch<Forward>* launch) {
  const Forward& a = launch->arguments;
  const Problem& p = a.problem;
  a.workers.share(*threads, p.batches * p.heads * p.tiles(), [&](Scratch scratch, i64 item) {
    // Late queries first, so that the last tiles to be taken are short ones.
    const i64 head = item / p.tiles();
    const Queries queries(p, head / p.heads, head % p.heads, p.tiles() - 1 - item % p.tiles());
    if (queries.count > 0) forward_tile(a, scratch, queries);
  });
}

OPDOCK_SIGNATURE("rows", opdock_attention_backward, Backward)
OPDOCK_EXPORT void opdock_attention_backward(const Threads* threads, const RowsLaunch<Backward>* launch) {
  const Backward& a = launch->arguments;
  const Problem& p = a.problem;
  a.workers.share(*threads, p.batches * p.key_heads * a.parts, [&](Scratch scratch, i64 item) {
    const i64 head = item / a.parts;
    backward_part(a, scratch, head / p.key_heads, head % p.key_heads, item % a.parts);
  });
}
