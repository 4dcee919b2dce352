// Runs a row kernel on torch's threads. gpu.h has the same Row and RowCache.
#pragma once

#include "../huge_pages.h"
#include "../parallel.h"
#include "cpu_at.h"

namespace opdock {

// Keeps the start of a row in fp32 from one pass to the next.
struct RowCache {
  static constexpr i64 kColumns = 8192;
  Pack packs[kColumns / kPack];

  OPDOCK_INLINE Pack& operator[](At at) { return packs[u64(at.column) / kPack]; }
};

struct Row {
  i64 index, width;
  i64 part, begin, end;  // this worker has the columns [begin, end)
  bool opens_part;       // whether it is its part's first row

  static constexpr bool is_aligned = false;

  // True for one caller in each row, which may store the row's single results.
  OPDOCK_INLINE bool is_leader() const { return begin == 0; }

  template <class Body>
  OPDOCK_INLINE void each(const Body& body) const {
    walk(begin, end, end, body);
  }

  // The packs that start before this column.
  template <class Body>
  OPDOCK_INLINE void each_before(i64 column, const Body& body) const {
    walk(0, column, end, body);
  }

  // As if the row had this many columns.
  template <class Body>
  OPDOCK_INLINE void each_of(i64 columns, const Body& body) const {
    walk(0, columns, columns, body);
  }

  OPDOCK_INLINE float sum(const Pack& pack) const { return across_lanes(fold(pack, Add{}), Add{}); }

  OPDOCK_INLINE float max(const Pack& pack) const {
    return across_lanes(fold(pack, Larger{}), Larger{});
  }

  // The processor's cache keeps it.
  OPDOCK_INLINE Line keep(Line line, i64 = 0) const { return line; }

  OPDOCK_INLINE bool caches(At at) const { return at.column < RowCache::kColumns; }

  // Sums down the columns of this row's part, in fp32.
  OPDOCK_INLINE void add_to_column_sums(const Matrix& sums, At at, const Pack& pack) const {
    const Line line{sums[part].data, DType::f32};
    at.store(line, opens_part ? pack : pack + at.load(line));
  }

 private:
  // `flatten` makes clang inline the body at both calls, so that its packs stay in registers.
  template <class Body>
  __attribute__((flatten)) OPDOCK_INLINE static void walk(i64 column, i64 stop, i64 end, const Body& body) {
    const i64 whole = end - kPack < stop ? end - kPack + 1 : stop;
    for (; column < whole; column += kPack) body(At{column, kPack});
    if (column < stop) body(At{column, int(u64(end - column) % kPack)});
  }
};

inline void prepare_result(Matrix* result, const Grid& grid) {
  if (!result || !*result) return;
  const DType dtype = DType(result->dtype);
  const i64 bytes = (grid.rows - 1) * result->bytes_apart + grid.width * size_of(dtype);
  prefer_huge_pages(result->data, bytes);
  // 16-bit results are bound by arithmetic, and gain nothing from bypassing the cache.
  result->flags = dtype == DType::f32 && bytes >= 8 << 20 ? kStreams : 0;
}

// The first is chosen if the kernel has `results()`.
template <class Arguments>
auto prepare_results(Arguments& arguments, const Grid& grid, int) -> decltype(void(arguments.results())) {
  prepare_result(arguments.results().first, grid), prepare_result(arguments.results().second, grid);
}
template <class Arguments>
void prepare_results(Arguments&, const Grid&, long) {}

// g++'s `flatten` misses the calls inside an always-inline function that it reaches directly. This
// ordinary one stands between.
template <class Arguments>
void run_row(const Arguments& arguments, const Row& row) {
  arguments(row);
}

// An item is one segment of every row of one part. `flatten` makes g++ inline the kernel's lambdas.
// The alignment keeps its loops' speed from depending on the length of the code before it.
template <class Arguments>
__attribute__((noinline, flatten, aligned(64))) void run_items(const RowsLaunch<Arguments>& shared, i64 length,
                                                               i64 segments, i64 item, i64 last) {
  const RowsLaunch<Arguments> own = shared;  // a copy that no store can alias, so it stays in registers
  const Grid& grid = shared.grid;
  for (i64 part = item / segments, segment = item % segments; item < last; ++item) {
    const i64 first = part * grid.rows_in_part, begin = segment * length;
    const i64 end = begin + length < grid.width ? begin + length : grid.width;
    for (i64 row = first; row < first + grid.rows_in_part && row < grid.rows; ++row)
      run_row(own.arguments, Row{row, own.grid.width, part, begin, end, row == first});
    if (++segment == segments) segment = 0, ++part;
  }
  finish_streams();
}

template <class Arguments>
void run_rows(const Threads& threads, RowsLaunch<Arguments> shared) {
  prepare_results(shared.arguments, shared.grid, 0);
  constexpr i64 kGrain = 8192;
  const Grid grid = shared.grid;
  const i64 length = !SplitsRows<Arguments>::value || grid.width < kSegment ? grid.width : kSegment;
  const i64 segments = (grid.width + length - 1) / length;
  const i64 grain = 1 + (kGrain - 1) / (length * grid.rows_in_part);
  parallel_for(threads, grid.parts * segments, grain,
               [&](i64 item, i64 last) { run_items(shared, length, segments, item, last); });
}

}  // namespace opdock

#define OPDOCK_ROWS(name, ...)                                                                          \
  OPDOCK_SIGNATURE("rows", name, __VA_ARGS__)                                                           \
  OPDOCK_EXPORT void name(const opdock::Threads* threads, const opdock::RowsLaunch<__VA_ARGS__>* launch) { \
    opdock::run_rows(*threads, *launch);                                                                \
  }
