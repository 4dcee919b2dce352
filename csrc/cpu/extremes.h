// The least and the greatest of some floats, found on their bits: I is an integer of their width.
#pragma once

#include <opdock/quantize.h>

#include "vec.h"

namespace opdock {

// The greatest word, in every lane. Compilers turn the copying into one shuffle.
template <int kApart = kLanes / 2, class V>
OPDOCK_INLINE V greatest_word(V x) {
  Words swapped;
  OPDOCK_UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = Words(x)[lane ^ kApart];
  x = x > V(swapped) ? x : V(swapped);
  if constexpr (kApart > 1) return greatest_word<kApart / 2>(x);
  else return x;
}

template <class I, class V>
OPDOCK_INLINE I greatest(V x) {
  x = greatest_word(x);
  return sizeof(I) == 4 || x[0] > x[1] ? x[0] : x[1];
}

// A NaN comes out as one of the two. `count` is at least 1.
template <class I>
OPDOCK_INLINE void find_extremes(const char* data, i64 count, I& low, I& high) {
  typedef I Vector __attribute__((vector_size(sizeof(Words))));
  constexpr int kBits = 8 * sizeof(I), kWidth = sizeof(Words) / sizeof(I);
  const auto read = [data](auto x, i64 index) {
    __builtin_memcpy(&x, data + index * sizeof(I), sizeof x);
    return decltype(x)(in_order<kBits>(x));
  };
  const auto include = [](auto x, auto& least, auto& most) {
    least = x < least ? x : least;
    most = x > most ? x : most;
  };
  if (count < kWidth) {
    low = high = read(I{}, 0);
    for (i64 i = 1; i < count; ++i) include(read(I{}, i), low, high);
  } else {
    // The last vector may overlap the one before it.
    Vector lows = read(Vector{}, count - kWidth), highs = lows;
    for (i64 i = 0; i < count - kWidth; i += kWidth) include(read(Vector{}, i), lows, highs);
    low = I(~greatest<I>(~lows)), high = greatest<I>(highs);
  }
  low = I(in_order<kBits>(low)), high = I(in_order<kBits>(high));
}

}  // namespace opdock
