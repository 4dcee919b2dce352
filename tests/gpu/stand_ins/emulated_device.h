// opdock/device.h's primitives, on the emulator. It shows logic and indexing, and neither speed
// nor a GPU's memory model.
#pragma once

#define OPDOCK_KERNEL extern "C" void
#define OPDOCK_SHARED static __attribute__((section("block_memory")))

namespace opdock {
int thread_index();
int block_index();
int block_count();
int warp_size();
void sync_block();
u32 shuffle_xor(u32 x, int mask);
template <class T>
OPDOCK_INLINE T per_thread(T x) {
  return x;
}
inline float square_root(float x) { return __builtin_sqrtf(x); }
inline double square_root(double x) { return __builtin_sqrt(x); }
inline float from_f16(u16 x) { return bit_cast<_Float16>(x); }
inline u16 to_f16(float x) { return bit_cast<u16>(_Float16(x)); }
}  // namespace opdock
