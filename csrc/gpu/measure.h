// For each row, the sums of the squares of the parameter and of the direction of its next step.
// Chunks are summed separately and then joined in a fixed order, so that replicas get the same bits.
#pragma once

#include "optimizer.h"

namespace opdock {

template <class Maths>
struct MeasureArguments {
  const Prepared<Maths>* prepared;
  double *of_chunks, *of_rows;  // two numbers for each
  Table<kOptimizerAddresses> table;
};

template <int N, class Maths>
OPDOCK_INLINE void measure_range(const Prepared<Maths>& prepared, const TableRow<kOptimizerAddresses>& row,
                                 int begin, int end, float (&sums)[2]) {
  constexpr int S = Maths::kMostStates;
  OPDOCK_NO_UNROLL for (int i = begin + thread_index() * N; i < end; i += kThreads * N) {
    float p[N], g[N], state[S][N];
    load_row(row, row.kind, S, i, p, g, state);
    OPDOCK_UNROLL for (int k = 0; k < N; ++k) {
      float own[S];
      OPDOCK_UNROLL for (int s = 0; s < S; ++s) own[s] = state[s][k];
      const float u = prepared.maths.direction(p[k], g[k] * prepared.grad_factor, own);
      sums[0] += p[k] * p[k], sums[1] += u * u;
    }
  }
}

template <class Maths>
OPDOCK_INLINE void measure_chunks(const MeasureArguments<Maths>& a) {
  static_assert(sizeof a <= kArgumentBytes, "too large for one launch");
  for (i64 chunk = block_index(); chunk < a.table.chunks(); chunk += block_count<kThreads>()) {
    const int r = a.table.row_of(chunk);
    const Prepared<Maths> prepared = a.prepared[per_thread(r)];
    const i64 first = a.table.first_element(r, chunk);
    const Span span = span_of(a.table.row[r], first);
    const auto row = advanced(a.table.row[r], first, Maths::kMostStates);
    float sums[2] = {};
    measure_range<8>(prepared, row, 0, span.wide, sums);
    measure_range<1>(prepared, row, span.wide, span.all, sums);
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) store_block_sum(sums[k], a.of_chunks + 2 * chunk + k);
  }
}

// One block for each row.
template <class Maths>
OPDOCK_INLINE void measure_rows(const MeasureArguments<Maths>& a) {
  const int r = block_index();
  const i64 begin = r ? a.table.row[r - 1].chunks_end : 0, end = a.table.row[r].chunks_end;
  for (int k = 0; k < 2; ++k) {
    double sum = 0;
    for (i64 chunk = begin + thread_index(); chunk < end; chunk += kThreads) sum += a.of_chunks[2 * chunk + k];
    store_block_sum(sum, a.of_rows + 2 * r + k);
  }
}

}  // namespace opdock

#define OPDOCK_MEASURE(name, Maths)                                                  \
  OPDOCK_TABLE_KERNEL(name##_chunks, opdock::MeasureArguments<Maths>, measure_chunks) \
  OPDOCK_TABLE_KERNEL(name##_rows, opdock::MeasureArguments<Maths>, measure_rows)
