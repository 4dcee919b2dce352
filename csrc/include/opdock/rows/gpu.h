// Runs a row kernel on a GPU. cpu.h has the same Row and RowCache.
//
// A team of 1 to kThreads threads shares a row. A team that has no row left runs an empty one, so
// that every thread of the block reaches each shuffle and barrier.
#pragma once

#include "../reduce.h"
#include "gpu_at.h"

namespace opdock {

// Keeps a thread's first pack of a row in registers from one pass to the next.
struct RowCache {
  Pack first;

  OPDOCK_INLINE Pack& operator[](At) { return first; }
};

struct Row {
  i64 index, width;
  i64 part, begin, end;  // this team has the columns [begin, end); an empty row ends at 0
  bool opens_part;       // whether it is its part's first row
  int team;              // the number of threads

  // True for one caller in each row, which may store the row's single results.
  OPDOCK_INLINE bool is_leader() const { return begin == 0 && end && (thread_index() & (team - 1)) == 0; }

  template <class Body>
  OPDOCK_INLINE void each(const Body& body) const {
    walk(begin, end, end, body);
  }

  // The packs that start before this column.
  template <class Body>
  OPDOCK_INLINE void each_before(i64 column, const Body& body) const {
    walk(0, column < end ? column : end, end, body);
  }

  // As if the row had this many columns.
  template <class Body>
  OPDOCK_INLINE void each_of(i64 columns, const Body& body) const {
    walk(0, end ? columns : 0, columns, body);
  }

  OPDOCK_INLINE float sum(const Pack& pack) const {
    return team_reduce(fold(pack, Add{}), team, Add{});
  }

  OPDOCK_INLINE float max(const Pack& pack) const {
    return team_reduce(fold(pack, Larger{}), team, Larger{});
  }

  OPDOCK_INLINE bool caches(At at) const { return at.column < team * kPack; }

  // Sums down the columns of this row's part, in fp32. A column always has the same thread.
  OPDOCK_INLINE void add_to_column_sums(const Matrix& sums, At at, const Pack& pack) const {
    const Line line{sums[part].data, DType::f32};
    at.store(line, opens_part ? pack : pack + at.load(line));
  }

 private:
  template <class Body>
  OPDOCK_INLINE void walk(i64 column, i64 stop, i64 end, const Body& body) const {
    column += (thread_index() & (team - 1)) * kPack;
    OPDOCK_NO_UNROLL for (; column < stop; column += team * kPack)
      body(At{column, end - column < kPack ? int(end - column) : kPack});
  }
};

template <class Arguments>
OPDOCK_INLINE void run_rows(const RowsLaunch<Arguments>& launch) {
  Grid grid = launch.grid;
  grid.rows = per_thread(grid.rows), grid.width = per_thread(grid.width);
  grid.parts = per_thread(grid.parts), grid.rows_in_part = per_thread(grid.rows_in_part);
  const int bits = per_thread(int(grid.team_bits)), teams = kThreads >> bits;
  const i64 segments = SplitsRows<Arguments>::value ? (grid.width + kSegment - 1) / kSegment : 1;
  const i64 stride = i64(block_count<kThreads>()) * teams;
  for (i64 lead = i64(block_index()) * teams; lead < grid.parts * segments; lead += stride) {
    const i64 item = lead + (thread_index() >> bits);
    const i64 part = segments == 1 ? item : Nest::quotient(item, segments);
    const i64 begin = (item - part * segments) * kSegment;
    const i64 end = segments == 1 || begin + kSegment > grid.width ? grid.width : begin + kSegment;
    OPDOCK_NO_UNROLL for (i64 turn = 0; turn < grid.rows_in_part; ++turn) {
      const i64 row = part * grid.rows_in_part + turn;
      const bool is_real = row < grid.rows;
      launch.arguments(Row{is_real ? row : 0, launch.grid.width, part, begin, is_real ? end : 0, turn == 0, 1 << bits});
    }
  }
}

}  // namespace opdock

#define OPDOCK_ROWS(name, ...)                \
  OPDOCK_SIGNATURE("rows", name, __VA_ARGS__) \
  OPDOCK_KERNEL_FITTING(3) name(const opdock::RowsLaunch<__VA_ARGS__> launch) { opdock::run_rows(launch); }
