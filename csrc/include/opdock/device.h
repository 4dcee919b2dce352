// What differs between CUDA and HIP. Only compiler built-ins are used, so no vendor header is needed.
//
// An `axis` is 0, 1 or 2. OPDOCK_KERNEL_UP_TO(n) promises blocks of at most n threads, and so lets
// the compiler share out the registers for that many.
#pragma once

#include "types.h"

#if !OPDOCK_GPU
#error "this header is for GPUs; include it under #if OPDOCK_GPU"
#endif

namespace opdock {
// The threads in a block, unless a launch names another number.
constexpr int kThreads = 256;
}  // namespace opdock

#if defined(OPDOCK_DEVICE_HEADER)  // another platform supplies what follows, as the emulator does
#include OPDOCK_DEVICE_HEADER

#elif defined(__HIP__)

#if !defined(OPDOCK_CODE_OBJECT)  // its version, which no compiler's own macro gives
#define OPDOCK_CODE_OBJECT 0
#endif
#define OPDOCK_KERNEL_UP_TO(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define OPDOCK_KERNEL OPDOCK_KERNEL_UP_TO(1024)
#define OPDOCK_SHARED __attribute__((shared))
#define OPDOCK_AXIS(name) \
  (axis == 0 ? __builtin_amdgcn_##name##_x() : axis == 1 ? __builtin_amdgcn_##name##_y() : __builtin_amdgcn_##name##_z())

namespace opdock {
OPDOCK_INLINE int thread_index(int axis = 0) { return OPDOCK_AXIS(workitem_id); }
OPDOCK_INLINE int thread_count(int axis = 0) { return OPDOCK_AXIS(workgroup_size); }
OPDOCK_INLINE int block_index(int axis = 0) { return OPDOCK_AXIS(workgroup_id); }
#if OPDOCK_CODE_OBJECT >= 5
// The first of the hidden arguments. The grid's size is in the dispatch packet, which is slow to read.
OPDOCK_INLINE int block_count(int axis = 0) {
  return ((const __attribute__((address_space(4))) u32*)__builtin_amdgcn_implicitarg_ptr())[axis];
}
#else
OPDOCK_INLINE int block_count(int axis = 0) { return OPDOCK_AXIS(grid_size) / u32(thread_count(axis)); }
#endif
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
OPDOCK_INLINE u32 shuffle_word(u32 x, int mask) {
  const u32 low = __builtin_amdgcn_mbcnt_lo(~0u, 0), lane = warp_size() == 64 ? __builtin_amdgcn_mbcnt_hi(~0u, low) : low;
  return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, x);
}
OPDOCK_INLINE void* dynamic_shared_bytes() {
  extern __attribute__((shared, aligned(16))) char opdock_dynamic_shared[];
  return opdock_dynamic_shared;
}
// Moves a value that all threads share to a vector register, since AMD's scalar ones run out first.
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

#define OPDOCK_KERNEL extern "C" __global__ void
#define OPDOCK_KERNEL_UP_TO(threads) OPDOCK_KERNEL __launch_bounds__(threads)
#define OPDOCK_SHARED __shared__
#define OPDOCK_AXIS(name) (axis == 0 ? name.x : axis == 1 ? name.y : name.z)

namespace opdock {
OPDOCK_INLINE int thread_index(int axis = 0) { return OPDOCK_AXIS(threadIdx); }
OPDOCK_INLINE int thread_count(int axis = 0) { return OPDOCK_AXIS(blockDim); }
OPDOCK_INLINE int block_index(int axis = 0) { return OPDOCK_AXIS(blockIdx); }
OPDOCK_INLINE int block_count(int axis = 0) { return OPDOCK_AXIS(gridDim); }
OPDOCK_INLINE int warp_size() { return 32; }
OPDOCK_INLINE void sync_block() { __syncthreads(); }
OPDOCK_INLINE u32 shuffle_word(u32 x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }
OPDOCK_INLINE void* dynamic_shared_bytes() {
  extern __shared__ __align__(16) char opdock_dynamic_shared[];
  return opdock_dynamic_shared;
}
template <class T>
OPDOCK_INLINE T per_thread(T x) {
  return x;
}
OPDOCK_INLINE float square_root(float x) { return ::sqrtf(x); }
OPDOCK_INLINE double square_root(double x) { return ::sqrt(x); }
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

// For blocks of up to `threads`, of which `blocks` fit in a multiprocessor. Left to choose that
// number, NVIDIA's assembler spills a few registers to raise it.
#if defined(__CUDACC__) && !defined(__HIP__)
#define OPDOCK_KERNEL_FITTING(threads, blocks) OPDOCK_KERNEL __launch_bounds__(threads, blocks)
#else
#define OPDOCK_KERNEL_FITTING(threads, blocks) OPDOCK_KERNEL_UP_TO(threads)
#endif

namespace opdock {

// Over all three axes, of which axis 0 varies fastest. Warps are runs of flat_thread_index().
OPDOCK_INLINE int flat_thread_count() { return thread_count(0) * thread_count(1) * thread_count(2); }
OPDOCK_INLINE int flat_thread_index() {
  return thread_index(0) + thread_count(0) * (thread_index(1) + thread_count(1) * thread_index(2));
}
OPDOCK_INLINE i64 flat_block_count() { return i64(block_count(0)) * block_count(1) * block_count(2); }
OPDOCK_INLINE i64 flat_block_index() {
  return block_index(0) + block_count(0) * (block_index(1) + i64(block_count(1)) * block_index(2));
}

// block_count() for a kernel that always has kBlockThreads threads. It saves a division on AMD.
template <int kBlockThreads>
OPDOCK_INLINE int block_count() {
#if defined(__HIP__) && OPDOCK_CODE_OBJECT < 5
  return __builtin_amdgcn_grid_size_x() / kBlockThreads;
#else
  return block_count(0);
#endif
}

// The `shared_bytes` of the launch, aligned to 16 bytes.
template <class T = void>
OPDOCK_INLINE T* dynamic_shared() {
  return static_cast<T*>(dynamic_shared_bytes());
}

// The x of the lane whose number is this lane's xor `mask`. Every thread of the warp must call it.
template <class T>
OPDOCK_INLINE T shuffle_xor(T x, int mask) {
  if constexpr (sizeof(T) % 4 != 0) {
    struct alignas(4) Padded { T value; };
    return shuffle_xor(Padded{x}, mask).value;
  } else {
    struct Words { u32 word[sizeof(T) / 4]; } words = bit_cast<Words>(x);
    OPDOCK_UNROLL for (u32 k = 0; k < sizeof(T) / 4; ++k) words.word[k] = shuffle_word(words.word[k], mask);
    return bit_cast<T>(words);
  }
}

}  // namespace opdock
