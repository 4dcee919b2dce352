// A row, as one thread of a GPU sees it. cpu.h has the same Row and RowCache.
//
// A team of threads, up to a whole block, shares a row. A team that has no row left runs an empty one, so
// that every thread of the block reaches each shuffle and barrier.
#pragma once

#include "../reduce.h"
#include "gpu_at.h"
#include "gpu_tensors.h"

namespace opdock {

// Keeps a thread's packs of a row in registers from one pass to the next. Unused ones cost nothing.
struct RowCache {
  Pack packs[kMostKeptPacks];

  OPDOCK_INLINE Pack& operator[](At at) { return packs[at.slot < 0 ? 0 : at.slot]; }
};

struct Row {
  i64 index, width;
  i64 part, begin, end;  // this team has the columns [begin, end); an empty row ends at 0
  bool opens_part, closes_part;  // whether it is its part's first row, and its last
  int team, member;              // the number of threads, and this one's place among them
  // The compiler knows these two.
  bool is_aligned;  // whether the kernel's tensors are as its `describe` asks
  int kept;         // if not 0, a thread has at most this many packs, and keeps them all
  RowCache* sums;   // down the columns of the part so far

  // True for one caller in each row, which may store the row's single results.
  OPDOCK_INLINE bool is_leader() const { return begin == 0 && end && member == 0; }

  template <class Body>
  OPDOCK_INLINE void each(const Body& body) const {
    is_aligned ? walk_aligned(end, body) : walk(begin, end, end, body);
  }

  // The packs that start before this column.
  template <class Body>
  OPDOCK_INLINE void each_before(i64 column, const Body& body) const {
    const i64 stop = column < end ? column : end;
    is_aligned ? walk_aligned(stop, body) : walk(0, stop, end, body);
  }

  // As if the row had this many columns.
  template <class Body>
  OPDOCK_INLINE void each_of(i64 columns, const Body& body) const {
    columns = afresh(columns);
    const i64 stop = end ? columns : 0;
    if (kept < 2 || team < 8) return walk(0, stop, columns, body);
    // A column has the same thread as in `each`, so that one may read what the other wrote.
    OPDOCK_NO_UNROLL for (i64 first = first_column() - begin; first < stop; first += kept * team * kPack)
      OPDOCK_NO_UNROLL for (i64 column = first; column < stop && column < first + kept * kRun; column += kRun)
        body(At{column, stop - column < kPack ? int(stop - column) : kPack});
  }

  OPDOCK_INLINE float sum(const Pack& pack) const {
    return team_reduce(fold(pack, Add{}), team, Add{});
  }

  OPDOCK_INLINE float max(const Pack& pack) const {
    return team_reduce(fold(pack, Larger{}), team, Larger{});
  }

  // Starts the loads of all of this thread's packs that begin before the column `stop`.
  OPDOCK_INLINE KeptLine keep(Line line, i64 stop = ~0ull >> 1) const {
    KeptLine result;
    result.line = line;
    const int left = columns_left(stop < end ? stop : end);
    OPDOCK_UNROLL for (int slot = 0; slot < kMostKeptPacks; ++slot)
      if (slot < kept && line.is_aligned && line.data && slot * kRun < left)
        result.packs[slot] = fetch<kPack>(line.data, first_column() + slot * kRun, line.dtype);
    return result;
  }

  OPDOCK_INLINE bool caches(At at) const { return kept ? at.slot >= 0 : at.column < team * kPack; }

  // Sums down the columns of this row's part, in fp32. A column always has the same thread.
  OPDOCK_INLINE void add_to_column_sums(const Matrix& matrix, At at, const Pack& pack) const {
    Line line = matrix[u32(part)];
    line.dtype = DType::f32;
    if (at.slot >= 0 && matrix.flags & (kFirstSums | kSecondSums)) {
      const Pack total = sums[(matrix.flags & kSecondSums) != 0][at] += pack;
      if (closes_part) at.store(line, total);
    } else {
      at.store(line, opens_part ? pack : pack + at.load(line));
    }
  }

 private:
  // Each 8 threads take `kept` runs that lie side by side, so a thread's packs are at constant offsets.
  static constexpr int kRun = 8 * kPack;
  OPDOCK_INLINE i64 first_column() const {
    return begin + u32((kept ? (member & ~7) * kept + (member & 7) : member) * kPack);
  }
  OPDOCK_INLINE int columns_left(i64 stop) const { return stop > first_column() ? int(stop - first_column()) : 0; }

  template <class Body>
  OPDOCK_INLINE void walk_aligned(i64 stop, const Body& body) const {
    if (kept) {
      const int left = columns_left(stop);
      OPDOCK_UNROLL for (int slot = 0; slot < kMostKeptPacks; ++slot)
        if (slot < kept && slot * kRun < left) body(At{first_column() + slot * kRun, kPack, true, slot});
    } else {
      OPDOCK_NO_UNROLL for (i64 column = first_column(); column < stop; column += team * kPack)
        body(At{column, kPack, true});
    }
  }

  template <class Body>
  OPDOCK_INLINE void walk(i64 column, i64 stop, i64 end, const Body& body) const {
    column += member * kPack;
    OPDOCK_NO_UNROLL for (; column < stop; column += team * kPack)
      body(At{column, end - column < kPack ? int(end - column) : kPack});
  }
};

}  // namespace opdock
