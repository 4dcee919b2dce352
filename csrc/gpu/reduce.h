// Joins a value across a team: an aligned run of threads, whose number is a power of two.
#pragma once

#include <opdock/device.h>

namespace opdock {

// Apart from the template that uses it, where g++ would ignore the emulator's placement.
OPDOCK_INLINE u64* warp_results() {
  OPDOCK_SHARED u64 of_warp[kThreads / 32];
  return of_warp;
}

template <class T>
OPDOCK_INLINE T of_other_lane(T x, int mask) {
  struct Words {
    u32 word[sizeof(T) / 4];
  } words = bit_cast<Words>(x);
  OPDOCK_UNROLL for (u32 k = 0; k < sizeof(T) / 4; ++k) words.word[k] = shuffle_xor(words.word[k], mask);
  return bit_cast<T>(words);
}

// Every thread of the block must call this. The order is fixed, and a whole team gets the same bits.
template <class T, class Join>
OPDOCK_INLINE T across_team(T x, int team, Join join) {
  static_assert(sizeof(T) <= sizeof(u64), "too large for warp_results");
  for (int mask = 1; mask < team && mask < warp_size(); mask *= 2) x = join(x, of_other_lane(x, mask));
  if (team <= warp_size()) return x;
  T* of_warp = reinterpret_cast<T*>(warp_results());
  const int first = (thread_index() & -team) / warp_size(), last = first + team / warp_size();
  if (thread_index() % warp_size() == 0) of_warp[thread_index() / warp_size()] = x;
  sync_block();
  x = of_warp[first];
  OPDOCK_NO_UNROLL for (int warp = first + 1; warp < last; ++warp) x = join(x, of_warp[warp]);
  sync_block();  // before the next call overwrites them
  return x;
}

OPDOCK_INLINE void store_block_sum(double x, double* total) {
  x = across_team(x, kThreads, [](double a, double b) { return a + b; });
  if (thread_index() == 0) *total = x;
}

}  // namespace opdock
