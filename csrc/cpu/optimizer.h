// Runs an optimizer's maths over a table: loads, gradient scaling, rounding, stores, step counts.
#pragma once

#include "table.h"
#include "vec.h"

namespace opdock {

// Laid out as opdock.ops._host packs it.
struct StepOptions {
  float grad_factor;  // unscaling, clipping and `maximize`, in one
  i32 stochastic;
};

template <class Maths>
struct Piece {
  char *param, *grad, *state[Maths::kMostStates];
  i64 first;  // the element of the tensor that these addresses point to
  RowKind kind;
  int states;
  float grad_factor;
  bool stochastic;
  u32 key;
};

// `count` is a multiple of kLanes. Callers fix fields of `piece` to constants, and the compiler
// then drops the branches on them.
template <class Maths>
OPDOCK_INLINE void update_vectors(const Maths maths, const Piece<Maths> piece, i64 count) {
  const RowKind kind = piece.kind;
  for (i64 i = 0; i < count; i += kLanes) {
    Floats p = load(piece.param, i, kind.param), state[Maths::kMostStates] = {};
    const Floats g = load(piece.grad, i, kind.grad) * piece.grad_factor;
#pragma GCC unroll 4
    for (int s = 0; s < Maths::kMostStates; ++s)
      if (s < piece.states) state[s] = load(piece.state[s], i, kind.state);
    maths.update(p, g, state, piece.states);
    if (piece.stochastic)
      round_row(p, state, piece.states, kind, piece.key, lane_indices() + u32(piece.first + i));
    store(piece.param, i, kind.param, p);
#pragma GCC unroll 4
    for (int s = 0; s < Maths::kMostStates; ++s)
      if (s < piece.states) store(piece.state[s], i, kind.state, state[s]);
  }
}

template <DType kParam, DType kState, bool kStochastic, class Maths>
OPDOCK_INLINE bool update_if_it_is(const Maths& maths, Piece<Maths> piece, i64 count) {
  const RowKind kind = piece.kind;
  if (kind.param != kParam || kind.grad != kParam || kind.state != kState ||
      piece.stochastic != kStochastic || piece.states != Maths::kUsualStates)
    return false;
  piece.kind = {kParam, kParam, kState, 0, 0};
  piece.stochastic = kStochastic;
  piece.states = Maths::kUsualStates;
  update_vectors(maths, piece, count);
  return true;
}

// The usual cases get a loop of their own. One loop for each of the 108 would slow the build.
template <class Maths>
__attribute__((noinline)) void update_piece(const Maths& maths, const Piece<Maths>& piece,
                                            i64 count) {
  if (update_if_it_is<DType::f32, DType::f32, false>(maths, piece, count) ||
      update_if_it_is<DType::bf16, DType::bf16, false>(maths, piece, count) ||
      update_if_it_is<DType::bf16, DType::bf16, true>(maths, piece, count) ||
      update_if_it_is<DType::bf16, DType::f32, false>(maths, piece, count))
    return;
  update_vectors(maths, piece, count);
}

// Fewer than kLanes elements go through a full vector on the stack, so nothing outside is touched.
template <class Maths>
void update_tail(const Maths& maths, const Piece<Maths>& piece, i64 count) {
  char buffers[2 + Maths::kMostStates][sizeof(Floats)] = {};
  const i64 param_bytes = count * size_of(piece.kind.param);
  const i64 state_bytes = count * size_of(piece.kind.state);
  const auto stage = [&](int slot, const char* from, i64 bytes) {
    return static_cast<char*>(__builtin_memcpy(buffers[slot], from, bytes));
  };
  Piece<Maths> staged = piece;
  staged.param = stage(0, piece.param, param_bytes);
  staged.grad = stage(1, piece.grad, count * size_of(piece.kind.grad));
  for (int s = 0; s < piece.states; ++s) staged.state[s] = stage(2 + s, piece.state[s], state_bytes);
  update_piece(maths, staged, kLanes);
  __builtin_memcpy(piece.param, staged.param, param_bytes);
  for (int s = 0; s < piece.states; ++s)
    __builtin_memcpy(piece.state[s], staged.state[s], state_bytes);
}

template <class Maths>
void run_optimizer(const Threads& threads, const Table& table, const StepOptions& step_options,
                   const typename Maths::Options& options) {
  for_each_piece(threads, table, [&](i64 row, i64 begin, i64 end) {
    const RowKind kind = table.kinds[row];
    const u32 step = next_step(table.step(row));
    const Maths maths(options, step);
    const bool is_narrow = kind.param != DType::f32 || kind.state != DType::f32;
    const auto piece_at = [&](i64 first) {
      Piece<Maths> piece{};
      piece.param = table.param(row) + first * size_of(kind.param);
      piece.grad = table.grads[row] + first * size_of(kind.grad);
      piece.states = Maths::state_count(options);
      for (int s = 0; s < piece.states; ++s)
        piece.state[s] = table.state(row, s) + first * size_of(kind.state);
      piece.first = first;
      piece.kind = kind;
      piece.grad_factor = step_options.grad_factor;
      piece.stochastic = step_options.stochastic && is_narrow;
      piece.key = noise_key(kind.place, step);
      return piece;
    };
    const i64 tail = (end - begin) % kLanes;
    update_piece(maths, piece_at(begin), end - begin - tail);
    if (tail) update_tail(maths, piece_at(end - tail), tail);
  });
  for (i64 row = 0; row < table.rows; ++row) table.step(row) = float(next_step(table.step(row)));
}

}  // namespace opdock
