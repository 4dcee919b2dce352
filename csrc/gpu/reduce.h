#pragma once

#include <opdock/device.h>

namespace opdock {

// The sum over the block, in thread 0. The order is fixed, so results repeat.
OPDOCK_INLINE double block_sum(double x) {
  OPDOCK_SHARED double of_warp[kThreads / 32];
  for (int mask = warp_size() / 2; mask; mask /= 2) {
    const u64 bits = bit_cast<u64>(x);
    const u64 low = shuffle_xor(u32(bits), mask), high = shuffle_xor(u32(bits >> 32), mask);
    x += bit_cast<double>(high << 32 | low);
  }
  if (thread_index() % warp_size() == 0) of_warp[thread_index() / warp_size()] = x;
  sync_block();
  if (thread_index() == 0)
    for (int warp = 1; warp < kThreads / warp_size(); ++warp) x += of_warp[warp];
  return x;
}

}  // namespace opdock
