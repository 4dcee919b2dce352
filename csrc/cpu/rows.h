// Runs a transformer block over its rows, on torch's threads. csrc/gpu/rows.h offers the same.
#pragma once

#include <opdock/parallel.h>

#include "at.h"
#include "fresh_pages.h"

#define OPDOCK_LAMBDA __attribute__((always_inline))

namespace opdock::blocks {

// Keeps the start of a row in fp32 from one pass to the next.
struct Memo {
  static constexpr i64 kColumns = 8192;
  Pack packs[kColumns / kPack];

  OPDOCK_INLINE Pack& operator[](At at) { return packs[u64(at.column) / kPack]; }
};

struct Row {
  i64 index, part, begin, end;
  bool opens_part;

  template <class Body>
  OPDOCK_INLINE void each(const Body& body) const {
    walk(begin, end, end, body);
  }

  // The packs that start before this column.
  template <class Body>
  OPDOCK_INLINE void each_before(i64 column, const Body& body) const {
    walk(0, column, end, body);
  }

  // As if the row had this width.
  template <class Body>
  OPDOCK_INLINE void each_of(i64 width, const Body& body) const {
    walk(0, width, width, body);
  }

  OPDOCK_INLINE float sum(const Pack& pack) const { return across_lanes(fold(pack, Add{}), Add{}); }

  OPDOCK_INLINE float largest(const Pack& pack) const {
    return across_lanes(fold(pack, Larger{}), Larger{});
  }

  OPDOCK_INLINE bool memo_reaches(At at) const { return at.column < Memo::kColumns; }

  // Sums down the columns of this row's part, in fp32.
  OPDOCK_INLINE void add_to_part(const Matrix& sums, At at, const Pack& pack) const {
    const Line line{sums[part].data, DType::f32};
    at.store(line, opens_part ? pack : pack + at.load(line));
  }

 private:
  template <class Body>
  OPDOCK_INLINE static void walk(i64 column, i64 stop, i64 end, const Body& body) {
    const i64 whole = end - kPack < stop ? end - kPack + 1 : stop;
    for (; column < whole; column += kPack) body(At{column, kPack});
    if (column < stop) body(At{column, int(u64(end - column) % kPack)});
  }
};

inline void prepare(Matrix* result, const Grid& grid) {
  if (!result || !*result) return;
  const DType dtype = DType(result->dtype);
  const i64 bytes = (grid.rows - 1) * result->bytes_apart + grid.width * size_of(dtype);
  prefer_huge_pages(result->data, bytes);
  // 16-bit results are bound by arithmetic, and gain nothing from bypassing the cache.
  result->streams = dtype == DType::f32 && bytes >= 8 << 20;
}

template <class Block>
void run(const Threads& threads, Block shared) {
  prepare(shared.results().first, shared.grid), prepare(shared.results().second, shared.grid);
  constexpr i64 kGrain = 8192;
  const Grid grid = shared.grid;
  const i64 length = Block::kCut == Cut::never || grid.width < kSegment ? grid.width : kSegment;
  const i64 segments = (grid.width + length - 1) / length;
  const i64 grain = 1 + (kGrain - 1) / (length * grid.rows_in_part);
  const i64 items = grid.parts * segments;
  parallel_for(threads, items, grain, [&](i64 item, i64 last) __attribute__((noinline)) {
    const Block block = shared;  // a copy that no store can change, so it may stay in registers
    for (i64 part = item / segments, segment = item % segments; item < last; ++item) {
      const i64 first = part * grid.rows_in_part, begin = segment * length;
      const i64 end = begin + length < grid.width ? begin + length : grid.width;
      for (i64 row = first; row < first + grid.rows_in_part && row < grid.rows; ++row)
        block(Row{row, part, begin, end, row == first});
      if (++segment == segments) segment = 0, ++part;
    }
    finish_streams();
  });
}

}  // namespace opdock::blocks

#define OPDOCK_BLOCK(name, Block)                                                              \
  OPDOCK_EXPORT void name(const opdock::Threads* threads, const opdock::blocks::Block* block) { \
    opdock::blocks::run(*threads, *block);                                                     \
  }
