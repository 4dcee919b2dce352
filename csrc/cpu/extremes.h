// The least and the greatest floats of each group, found on their bits. I is an integer of their
// width, and V a vector of I, so that 16-bit values are compared twice as many at a time.
#pragma once

#include <opdock/simd.h>

#include "common/quantize.h"

namespace opdock {

// Leaves, in word k of x[0], the greatest of the words of x[k]. Compilers turn the copying of lanes
// into blends and shuffles.
template <int kApart = kLanes / 2, class V>
OPDOCK_INLINE void fold_lanes(V (&x)[kLanes]) {
  const auto is_second = (lane_indices() & u32(kApart)) != 0;
  OPDOCK_UNROLL for (int k = 0; k < kApart; ++k) {
    const Words first = Words(x[k]), second = Words(x[k + kApart]);
    const Words kept = is_second ? second : first, others = is_second ? first : second;
    Words swapped;
    OPDOCK_UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = others[lane ^ kApart];
    x[k] = V(kept) > V(swapped) ? V(kept) : V(swapped);
  }
  if constexpr (kApart > 1) fold_lanes<kApart / 2>(x);
}

// The greatest of each vector, as `in_order` gave it, in the low bits of a lane.
template <class V>
OPDOCK_INLINE Words greatest_of_each(V (&x)[kLanes]) {
  fold_lanes(x);
  if (sizeof x[0][0] == 4) return Words(x[0]);
  const V upper = V(Words(x[0]) >> 16);
  return Words(x[0] > upper ? x[0] : upper);
}

template <class I, class V>
OPDOCK_INLINE Floats as_floats(Words ordered, DType dtype) {
  const Words bits = Words(in_order<8 * sizeof(I)>(V(ordered)));
  if (sizeof(I) == 4) return Floats(bits);
  return dtype == DType::bf16 ? Floats(bits << 16) : from_f16(top_halves(bits << 16));
}

// Lane k gets the extremes of group k of these `count` elements. A NaN comes out as one of the two.
// With kMagnitudes, both are the greatest magnitude, which takes less than half the work.
template <class I, bool kMagnitudes>
OPDOCK_INLINE void find_extremes(const char* data, DType dtype, i64 count, i64 group_size,
                                 Floats& low, Floats& high) {
  typedef I V __attribute__((vector_size(sizeof(Words))));
  constexpr int kWidth = sizeof(V) / sizeof(I);
  const auto read = [data](auto x, i64 index) {
    __builtin_memcpy(&x, data + index * sizeof(I), sizeof x);
    return decltype(x)(kMagnitudes ? x & I(~0u >> (33 - 8 * sizeof(I))) : in_order<8 * sizeof(I)>(x));
  };
  V inverted_lows[kLanes], highs[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const i64 begin = lane * group_size, end = lesser(begin + group_size, count);
    V least{}, most{};
    const auto include = [&](V x) { least = x < least ? x : least, most = x > most ? x : most; };
    if (end - begin >= kWidth) {
      least = most = read(V{}, end - kWidth);  // which may overlap the one before it
      for (i64 i = begin; i < end - kWidth; i += kWidth) include(read(V{}, i));
    } else if (end > begin) {
      least = most = V{} + read(I{}, begin);
      for (i64 i = begin + 1; i < end; ++i) include(V{} + read(I{}, i));
    }
    if (!kMagnitudes) inverted_lows[lane] = ~least;
    highs[lane] = most;
  }
  high = as_floats<I, V>(greatest_of_each(highs), dtype);
  low = kMagnitudes ? high : as_floats<I, V>(~greatest_of_each(inverted_lows), dtype);
}

}  // namespace opdock
