// For each row, the sums of the squares of the parameter and of the direction of its next step.
#pragma once

#include "optimizer.h"

namespace opdock {

struct Squares {
  Floats param, direction;
};

// Lanes from `lanes` on are padding.
template <class Maths>
OPDOCK_INLINE void add_squares(const Maths& maths, const Piece<Maths>& piece, i64 i, u32 lanes,
                               Squares& sums) {
  Floats state[Maths::kMostStates];
  OPDOCK_UNROLL for (int s = 0; s < Maths::kMostStates; ++s)
    state[s] = load(piece.state[s], i, piece.kind.state);
  const Floats p = load(piece.param, i, piece.kind.param);
  Floats u = maths.direction(p, load(piece.grad, i, piece.kind.grad) * piece.grad_factor, state);
  if (lanes < kLanes) u = lane_indices() < lanes ? u : Floats{};
  sums.param += p * p, sums.direction += u * u;
}

OPDOCK_INLINE void add_lanes(const Squares& sums, double (&totals)[2]) {
  for (int lane = 0; lane < kLanes; ++lane) totals[0] += sums.param[lane], totals[1] += sums.direction[lane];
}

// `count` is a multiple of kStride. Runs are short enough to sum in fp32.
template <class Maths>
OPDOCK_INLINE void measure_strides(const Maths maths, const Piece<Maths>& piece, i64 count,
                                   double (&totals)[2]) {
  constexpr i64 kRun = 32 * kLanes;
  const i64 section = count / kSections, second = kSections == 2 ? section : kLanes;
  for (i64 run = 0; run < section; run += kRun) {
    Squares sums{};  // one for both sections: a second would not fit AVX2's registers
    for (i64 i = run; i < section && i < run + kRun; i += kStride / kSections) {
      OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
        prefetch_row(piece, i + k * second);
        add_squares(maths, piece, i + k * second, kLanes, sums);
      }
    }
    add_lanes(sums, totals);
  }
}

template <DType kParam, DType kState, class Maths>
OPDOCK_INLINE bool try_measure(const Maths& maths, Piece<Maths> piece, i64 count, double (&totals)[2]) {
  if (piece.kind.param != kParam || piece.kind.grad != kParam || piece.kind.state != kState) return false;
  piece.kind = {kParam, kParam, kState, 0, 0};
  measure_strides(maths, piece, count, totals);
  return true;
}

// `squares` holds two zeros for each row.
template <class Maths>
void measure(const Threads& threads, const Table& table, const StepOptions& step_options,
             const typename Maths::Options& options, double* squares) {
  for_each_piece(threads, table, [&](i64 row, i64 begin, i64 end) {
    const Maths maths(options, next_step(table.step(row)));
    const i64 tail = (end - begin) % kStride, count = end - begin - tail;
    const Piece<Maths> piece = piece_of<Maths>(table, row, begin, step_options, options);
    double totals[2] = {};
    if (!try_measure<DType::f32, DType::f32>(maths, piece, count, totals) &&
        !try_measure<DType::bf16, DType::bf16>(maths, piece, count, totals))
      measure_strides(maths, piece, count, totals);
    if (tail) {
      const Staged<Maths> staged(piece_of<Maths>(table, row, end - tail, step_options, options), tail);
      Squares sums{};
      OPDOCK_NO_UNROLL for (i64 i = 0; i < tail; i += kLanes) add_squares(maths, staged.piece, i, u32(tail - i), sums);
      add_lanes(sums, totals);
    }
    for (int k = 0; k < 2; ++k) add_atomically(squares[2 * row + k], totals[k]);
  });
}

}  // namespace opdock

#define OPDOCK_MEASURE(name, Maths)                                                                  \
  OPDOCK_EXPORT void name##_measure(const opdock::Threads* threads, const opdock::Table* table,      \
                                    const opdock::StepOptions* step, const Maths::Options* options, \
                                    double* squares) {                                               \
    opdock::measure<Maths>(*threads, *table, *step, *options, squares);                              \
  }
