// Runs a transformer block over its rows. csrc/cpu/rows.h offers the same.
//
// A team of 1 to kThreads threads shares a row. Every thread of a block takes every turn, with an
// empty row if need be, so that all of them reach each shuffle and barrier.
#pragma once

#include "at.h"
#include "reduce.h"

#define OPDOCK_LAMBDA

namespace opdock::blocks {

// Keeps a thread's first pack of a row in registers from one pass to the next.
struct Memo {
  Pack first;

  OPDOCK_INLINE Pack& operator[](At) { return first; }
};

struct Row {
  i64 index, part, begin, end;
  bool opens_part;
  int team;

  template <class Body>
  OPDOCK_INLINE void each(const Body& body) const {
    walk(begin, end, end, body);
  }

  // The packs that start before this column.
  template <class Body>
  OPDOCK_INLINE void each_before(i64 column, const Body& body) const {
    walk(0, column < end ? column : end, end, body);
  }

  // As if the row had this width.
  template <class Body>
  OPDOCK_INLINE void each_of(i64 width, const Body& body) const {
    walk(0, end ? width : 0, width, body);
  }

  OPDOCK_INLINE float sum(const Pack& pack) const {
    return across_team(fold(pack, Add{}), team, Add{});
  }

  OPDOCK_INLINE float largest(const Pack& pack) const {
    return across_team(fold(pack, Larger{}), team, Larger{});
  }

  OPDOCK_INLINE bool memo_reaches(At at) const { return at.column < team * kPack; }

  // Sums down the columns of this row's part, in fp32. A column always has the same thread.
  OPDOCK_INLINE void add_to_part(const Matrix& sums, At at, const Pack& pack) const {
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

template <class Block>
OPDOCK_INLINE void run(const Block& block) {
  Grid grid = block.grid;
  grid.rows = per_thread(grid.rows), grid.width = per_thread(grid.width);
  grid.parts = per_thread(grid.parts), grid.rows_in_part = per_thread(grid.rows_in_part);
  const int bits = per_thread(int(grid.team_bits)), teams = kThreads >> bits;
  const i64 segments = Block::kCut == Cut::never ? 1 : (grid.width + kSegment - 1) / kSegment;
  const i64 stride = i64(block_count()) * teams;
  for (i64 lead = i64(block_index()) * teams; lead < grid.parts * segments; lead += stride) {
    const i64 item = lead + (thread_index() >> bits);
    const i64 part = segments == 1 ? item : Nest::quotient(item, segments);
    const i64 begin = (item - part * segments) * kSegment;
    const i64 end = segments == 1 || begin + kSegment > grid.width ? grid.width : begin + kSegment;
    OPDOCK_NO_UNROLL for (i64 turn = 0; turn < grid.rows_in_part; ++turn) {
      const i64 row = part * grid.rows_in_part + turn;
      const bool is_real = row < grid.rows;
      block(Row{is_real ? row : 0, part, begin, is_real ? end : 0, turn == 0, 1 << bits});
    }
  }
}

}  // namespace opdock::blocks

// Left to choose its own occupancy, NVIDIA's assembler spills a few registers to raise it.
#if defined(__CUDACC__) && !defined(__HIP__)
#define OPDOCK_BLOCK_KERNEL extern "C" __global__ void __launch_bounds__(opdock::kThreads, 3)
#else
#define OPDOCK_BLOCK_KERNEL OPDOCK_KERNEL
#endif

#define OPDOCK_BLOCK(name, Block) \
  OPDOCK_BLOCK_KERNEL name(const opdock::blocks::Block block) { opdock::blocks::run(block); }
