// Products of small fp32 matrices that lie in the cache.
#pragma once

#include <opdock/rows.h>

#include "../vectors.h"

namespace opdock::attention {

// A product's right factor and its result are strips of this many columns.
constexpr int kStrip = 2 * kLanes;

// Two sums for each row, with registers to spare for the factors.
#if defined(OPDOCK_AVX512) || defined(__aarch64__)
constexpr int kRowsAtOnce = 12;
#else
constexpr int kRowsAtOnce = 6;
#endif

// The left factor is read one element at a time, so it may be transposed.
struct Left {
  const float* data;
  i64 row_apart, column_apart;
};

template <int kRows, bool kAdds>
OPDOCK_INLINE void multiply_rows(float* result, Left left, const float* right, i64 depth) {
  Floats sums[kRows][2] = {};
  do {  // g++ would keep the sums on the stack around a loop that may not run
    const Floats low = get(right), high = get(right + kLanes);
    OPDOCK_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(left.data[row * left.row_apart]);
      sums[row][0] = multiply_add(factor, low, sums[row][0]);
      sums[row][1] = multiply_add(factor, high, sums[row][1]);
    }
    left.data += left.column_apart, right += kStrip;
  } while (--depth);
  OPDOCK_UNROLL for (int row = 0; row < kRows; ++row, result += kStrip) {
    put(result, kAdds ? get(result) + sums[row][0] : sums[row][0]);
    put(result + kLanes, kAdds ? get(result + kLanes) + sums[row][1] : sums[row][1]);
  }
}

template <bool kAdds>
OPDOCK_INLINE void multiply_strip(float* result, Left left, const float* right, i64 rows, i64 depth) {
  const auto advance = [&](int done) { rows -= done, result += done * kStrip, left.data += done * left.row_apart; };
  // Fewer than four rows would wait for their own sums, so 8 rows are 4 + 4, and not 6 + 2.
  for (; rows >= kRowsAtOnce && rows != 8; advance(kRowsAtOnce)) multiply_rows<kRowsAtOnce, kAdds>(result, left, right, depth);
  for (; rows >= 4; advance(4)) multiply_rows<4, kAdds>(result, left, right, depth);
  for (; rows > 0; advance(1)) multiply_rows<1, kAdds>(result, left, right, depth);
}

// result[rows][kStrip] = left[rows][depth] * right[depth][kStrip], for a depth of at least 1.
__attribute__((noinline)) inline void multiply(float* result, const Left& left, const float* right, i64 rows, i64 depth) {
  multiply_strip<false>(result, left, right, rows, depth);
}

// The same, added to the result.
__attribute__((noinline)) inline void add_product(float* result, const Left& left, const float* right, i64 rows, i64 depth) {
  multiply_strip<true>(result, left, right, rows, depth);
}

}  // namespace opdock::attention
