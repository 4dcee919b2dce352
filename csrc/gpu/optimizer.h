// Runs an optimizer's maths over a table, in two kernels. `prepare` advances each tensor's step
// count and works out its constants, once. `update` streams the elements. Neither needs the host.
#pragma once

#include "table.h"

namespace opdock {

// A number that may live on the device.
struct Scalar {
  const double* address;
  double value;
  OPDOCK_INLINE double get() const { return address ? *address : value; }
};

template <class Maths>
struct alignas(64) Prepared {
  Maths maths;
  float grad_factor;
  u32 key, skip;
};

template <class Maths>
struct PrepareArguments {
  Prepared<Maths>* prepared;
  const double* rate_factors;  // null, or one for each row
  Scalar lr, grad_factor, skip;
  i32 rows, advance;
  float* steps[kThreads];
  u32 places[kThreads];
  typename Maths::Options options;
};

// Addresses: the parameter, the gradient, then each state.
constexpr int kOptimizerAddresses = 5;

template <class Maths>
struct UpdateArguments {
  const Prepared<Maths>* prepared;
  i32 states, stochastic;
  Table<kOptimizerAddresses> table;
};

template <class Maths>
OPDOCK_INLINE void prepare(const PrepareArguments<Maths>& a) {
  static_assert(sizeof(Prepared<Maths>) == 64 && sizeof a <= kArgumentBytes, "see opdock.ops._multi_tensor");
  const int row = thread_index();
  if (row >= a.rows) return;
  typename Maths::Options options = a.options;
  options.lr = a.lr.get() * (a.rate_factors ? a.rate_factors[row] : 1.0);
  const u32 step = next_step(*a.steps[row]);
  const bool skip = a.skip.get() != 0;
  a.prepared[row] = {Maths(options, step), float(a.grad_factor.get()), noise_key(a.places[row], step), skip};
  if (a.advance && !skip) *a.steps[row] = float(step);
}

// The row, with its addresses moved on to the element `first`.
OPDOCK_INLINE TableRow<kOptimizerAddresses> advanced(TableRow<kOptimizerAddresses> row, i64 first, int states) {
  const RowKind kind = row.kind;
  OPDOCK_UNROLL for (int i = 0; i < kOptimizerAddresses; ++i)
    if (i < 2 + states)
      row.data[i] += per_thread(first) * size_of(i == 0 ? kind.param : i == 1 ? kind.grad : kind.state);
  return row;
}

// All of its loads start before any is waited for.
template <int N, int S>
OPDOCK_INLINE void load_row(const TableRow<kOptimizerAddresses>& row, RowKind kind, int states, int i, float (&p)[N],
                            float (&g)[N], float (&state)[S][N]) {
  const Fetched<N> params = fetch<N>(row.data[0], i, kind.param), grads = fetch<N>(row.data[1], i, kind.grad);
  Fetched<N> held[S] = {};
  OPDOCK_UNROLL for (int s = 0; s < S; ++s)
    if (s < states) held[s] = fetch<N>(row.data[2 + s], i, kind.state);
  widen(params, kind.param, p), widen(grads, kind.grad, g);
  OPDOCK_UNROLL for (int s = 0; s < S; ++s) widen(held[s], kind.state, state[s]);
}

// Callers pass constants for `kind`, `states` and `stochastic` where they can, to fold branches.
template <int N, class Maths>
OPDOCK_INLINE void update_range(const Prepared<Maths>& prepared, const TableRow<kOptimizerAddresses>& row,
                                RowKind kind, int states, bool stochastic, u32 first, int begin,
                                int end) {
  constexpr int S = Maths::kMostStates;
  OPDOCK_NO_UNROLL for (int i = begin + thread_index() * N; i < end; i += kThreads * N) {
    float p[N], g[N], state[S][N];
    load_row(row, kind, states, i, p, g, state);
    OPDOCK_UNROLL for (int k = 0; k < N; ++k) {
      float own[S];
      OPDOCK_UNROLL for (int s = 0; s < S; ++s) own[s] = state[s][k];
      prepared.maths.update(p[k], g[k] * prepared.grad_factor, own, states);
      if (stochastic) round_row(p[k], own, states, kind, prepared.key, first + i + k);
      OPDOCK_UNROLL for (int s = 0; s < S; ++s) state[s][k] = own[s];
    }
    store(row.data[0], i, kind.param, p);
    OPDOCK_UNROLL for (int s = 0; s < S; ++s)
      if (s < states) store(row.data[2 + s], i, kind.state, state[s]);
  }
}

template <class Maths>
OPDOCK_INLINE void update(const UpdateArguments<Maths>& a) {
  static_assert(sizeof a <= kArgumentBytes, "too large for one launch");
  for (i64 chunk = block_index(); chunk < a.table.chunks(); chunk += block_count<kThreads>()) {
    const int r = a.table.row_of(chunk);
    const Prepared<Maths> prepared = a.prepared[per_thread(r)];
    if (prepared.skip) continue;
    const i64 first = a.table.first_element(r, chunk);
    Span span = span_of(a.table.row[r], first);
    span.wide = per_thread(span.wide), span.all = per_thread(span.all);
    const auto row = advanced(a.table.row[r], first, a.states);
    const RowKind kind = row.kind;
    constexpr RowKind all_f32{DType::f32, DType::f32, DType::f32, 0, 0}, all_bf16{DType::bf16, DType::bf16, DType::bf16, 0, 0};
    const bool is_alike = kind.param == kind.grad && kind.param == kind.state;
    // Four floats a thread, so that a warp's accesses are contiguous.
    if (is_alike && kind.param == DType::f32)
      update_range<4>(prepared, row, all_f32, a.states, false, 0, 0, span.wide);
    else if (is_alike && kind.param == DType::bf16 && !a.stochastic)
      update_range<8>(prepared, row, all_bf16, a.states, false, 0, 0, span.wide);
    else
      update_range<8>(prepared, row, kind, a.states, a.stochastic, u32(first), 0, span.wide);
    update_range<1>(prepared, row, kind, a.states, a.stochastic, u32(first), span.wide, span.all);
  }
}

}  // namespace opdock

#define OPDOCK_OPTIMIZER(name, Maths)                                          \
  OPDOCK_TABLE_KERNEL(name##_prepare, opdock::PrepareArguments<Maths>, prepare) \
  OPDOCK_TABLE_KERNEL(name, opdock::UpdateArguments<Maths>, update)             \
  OPDOCK_TABLE_KERNEL(name##_convert, opdock::ConvertArguments, convert)
