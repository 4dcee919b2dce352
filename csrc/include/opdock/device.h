// All that differs between CUDA and HIP. Only compiler built-ins are used, so no header is needed.
#pragma once

#include "types.h"

namespace opdock {
// Every kernel runs in blocks of this many threads, as opdock.gpu launches them.
constexpr int kThreads = 256;
}  // namespace opdock

#if defined(OPDOCK_DEVICE_HEADER)  // another platform supplies what follows, as the tests' emulator does
#include OPDOCK_DEVICE_HEADER

#elif defined(__HIP__)

#define OPDOCK_KERNEL \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, opdock::kThreads))) void
#define OPDOCK_SHARED __attribute__((shared))

namespace opdock {
OPDOCK_INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
OPDOCK_INLINE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
OPDOCK_INLINE int block_count() { return __builtin_amdgcn_grid_size_x() / kThreads; }
OPDOCK_INLINE int warp_size() {
#if defined(__GFX9__) || defined(__GFX8__)
  return 64;
#elif defined(__AMDGCN_WAVEFRONT_SIZE)
  return __AMDGCN_WAVEFRONT_SIZE;
#else
  return __builtin_amdgcn_wavefrontsize();
#endif
}
OPDOCK_INLINE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
OPDOCK_INLINE u32 shuffle_xor(u32 x, int mask) {
  return __builtin_amdgcn_ds_bpermute(((thread_index() % warp_size()) ^ mask) * 4, x);
}
// Hides that all threads share a value, since scalar registers run out before vector ones do.
template <class T>
OPDOCK_INLINE T per_thread(T x) {
  asm("" : "+v"(x));
  return x;
}
OPDOCK_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
OPDOCK_INLINE double square_root(double x) { return __builtin_sqrt(x); }
OPDOCK_INLINE float from_f16(u16 x) { return bit_cast<_Float16>(x); }
OPDOCK_INLINE u16 to_f16(float x) { return bit_cast<u16>(_Float16(x)); }
}  // namespace opdock

#else

#define OPDOCK_KERNEL extern "C" __global__ void __launch_bounds__(opdock::kThreads)
#define OPDOCK_SHARED __shared__

namespace opdock {
OPDOCK_INLINE int thread_index() { return threadIdx.x; }
OPDOCK_INLINE int block_index() { return blockIdx.x; }
OPDOCK_INLINE int block_count() { return gridDim.x; }
OPDOCK_INLINE int warp_size() { return 32; }
OPDOCK_INLINE void sync_block() { __syncthreads(); }
OPDOCK_INLINE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }
template <class T>
OPDOCK_INLINE T per_thread(T x) {
  return x;
}
OPDOCK_INLINE float square_root(float x) { return sqrtf(x); }
OPDOCK_INLINE double square_root(double x) { return sqrt(x); }
OPDOCK_INLINE float from_f16(u16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
OPDOCK_INLINE u16 to_f16(float x) {
  u16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}
}  // namespace opdock

#endif
