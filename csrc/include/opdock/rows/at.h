// One pack's position in a row. cpu_at.h and gpu_at.h define the methods that touch memory.
#pragma once

#include "layout.h"

namespace opdock {

struct KeptLine;

// The `count` elements from `column` on. The rest of the pack is its tail, which reads as 0 and is
// never written.
struct At {
  i64 column;
  int count;
  bool is_whole = false;  // whether it is known to be a whole pack, at a multiple of kPack
  int slot = -1;          // which of a GPU thread's kept packs it is

  OPDOCK_INLINE Pack load(Line line) const;
#if OPDOCK_GPU
  OPDOCK_INLINE Pack load(const KeptLine& kept) const;
  OPDOCK_INLINE Pack load(const KeptLine& kept, float tail) const { return fill_tail(load(kept), tail); }
#endif
  OPDOCK_INLINE void store(Line line, const Pack& pack) const;

  // The tail reads as `tail`.
  OPDOCK_INLINE Pack load(Line line, float tail) const { return fill_tail(load(line), tail); }

  // Stores a + b, and returns it as it was rounded. If the line is 16-bit, both came from that dtype.
  OPDOCK_INLINE Pack store_sum(Line line, const Pack& a, const Pack& b) const;

  // `other` in the tail, and from column `end` on.
  OPDOCK_INLINE Pack fill_tail(Pack pack, float other, i64 end = ~0ull >> 1) const;

  // `other` wherever a bool is true.
  OPDOCK_INLINE Pack masked_fill(Line flags, Pack pack, float other) const;

  // Fetches these columns of another row, during a pass that waits for no memory. It never faults.
  OPDOCK_INLINE void prefetch(const Matrix& matrix, i64 row) const;

  // Each element's column. A float counts exactly up to 2^24.
  OPDOCK_INLINE Pack columns() const { return pack_indices() + float(column); }

  // 1 in column `hot` and 0 elsewhere, in a row of any width.
  OPDOCK_INLINE Pack one_hot(i64 hot) const {
    const auto is_hot = [](Floats index, Floats wanted) { return index == wanted ? splat(1) : splat(0); };
    return map(is_hot, pack_indices(), float(hot - column));
  }
};

}  // namespace opdock
