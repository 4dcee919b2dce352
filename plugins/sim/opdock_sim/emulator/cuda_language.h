// CUDA C++ for a host compiler, on the emulator. It is included ahead of every kernel's source.
#pragma once

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

// After the system's headers, which would take it for nvcc.
#define __CUDACC__ 1
#define __CUDA_ARCH__ 800
#define OPDOCK_DEVICE_HEADER <opdock_device.h>

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__  // empty, since the host's headers use this word inside __attribute__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Every fiber runs on one host thread, so they share what is local to it.
#define __shared__ thread_local

#undef assert
#define assert(condition) \
  ((condition) ? void() : opdock_sim::fail("fails assert(%s), at %s:%d", #condition, __FILE__, __LINE__))
[[noreturn]] inline void __trap() { opdock_sim::fail("calls __trap()"); }

// A copy whose size is known becomes plain loads and stores, and those are checked.
extern "C" void* __tsan_memcpy(void*, const void*, size_t);
extern "C" void* __tsan_memset(void*, int, size_t);
#define memcpy(to, from, bytes) \
  (__builtin_constant_p(bytes) && (bytes) <= 8 ? __builtin_memcpy(to, from, bytes) : __tsan_memcpy(to, from, bytes))
#define memset __tsan_memset
// The host's library checks nothing. These names are changed in the assembler, since a compiler
// makes calls of its own for loops and for copies of structs.
asm(".set memcpy, __tsan_memcpy\n.set memmove, __tsan_memmove\n.set memset, __tsan_memset");
#define OPDOCK_SIM_CHECKED(name) asm(".set " #name ", opdock_sim_" #name "\n.set " #name "f, opdock_sim_" #name "f");
OPDOCK_SIM_CHECKED(sincos) OPDOCK_SIM_CHECKED(modf) OPDOCK_SIM_CHECKED(frexp) OPDOCK_SIM_CHECKED(remquo)

// Where a thread is

using dim3 = opdock_sim::Dim3;
using uint3 = opdock_sim::Dim3;
static const dim3 &threadIdx = opdock_sim::thread_id, &blockIdx = opdock_sim::block_id;
static const dim3 &blockDim = opdock_sim::block_size, &gridDim = opdock_sim::grid_size;
static const int& warpSize = opdock_sim::launch.warp_size;

// Barriers

inline void __syncthreads(int line = __builtin_LINE()) { opdock_sim::sync_block(line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return opdock_sim::sync_block(line, vote); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return opdock_sim::sync_block(line, vote) != 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return opdock_sim::sync_block(line, !vote) == 0; }
inline void __syncwarp(uint64_t mask = ~0ull) { opdock_sim::meet(mask, 0, true); }
inline uint64_t __activemask(int line = __builtin_LINE()) { return opdock_sim::active_lanes(line); }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }

// Shuffles and votes

namespace opdock_sim {

template <class To, class From>
inline To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

// `source` counts from the first lane of this thread's group of `width`. Outside it, x is kept.
template <class T>
inline T shuffle(uint64_t mask, T x, int source, int width) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  const int lane = running % warpSize / width * width + source;
  const WarpExchange meeting = meet(mask, same_bits<uint64_t>(x));
  if (source < 0 || source >= width) return x;
  // A lane that did not come gives garbage.
  return same_bits<T>(lane < 64 && meeting.lanes >> lane & 1 ? meeting.values[lane] : ~uint64_t(0));
}

template <class T, class Change>
inline T update_atomically(T* address, Change change) {
  T old;
  load_atomically(address, &old, sizeof old);
  const T changed = change(old);
  store_atomically(address, &changed, sizeof changed);
  return old;
}

}  // namespace opdock_sim

template <class T>
inline T __shfl_sync(uint64_t mask, T x, int lane, int width = warpSize) {
  return opdock_sim::shuffle(mask, x, lane & (width - 1), width);
}
template <class T>
inline T __shfl_up_sync(uint64_t mask, T x, unsigned delta, int width = warpSize) {
  return opdock_sim::shuffle(mask, x, int(opdock_sim::running % width - delta), width);
}
template <class T>
inline T __shfl_down_sync(uint64_t mask, T x, unsigned delta, int width = warpSize) {
  return opdock_sim::shuffle(mask, x, int(opdock_sim::running % width + delta), width);
}
template <class T>
inline T __shfl_xor_sync(uint64_t mask, T x, int bits, int width = warpSize) {
  // Unlike the others, it can reach an earlier group.
  const int own = opdock_sim::running % warpSize, other = own ^ bits;
  return opdock_sim::shuffle(mask, x, other / width > own / width ? own : other, warpSize);
}

inline uint64_t __ballot_sync(uint64_t mask, int vote) {
  const opdock_sim::WarpExchange meeting = opdock_sim::meet(mask, vote != 0);
  uint64_t votes = 0;
  for (int lane = 0; lane < warpSize; ++lane) votes |= (meeting.values[lane] & 1) << lane;
  return votes & meeting.lanes;
}
inline int __any_sync(uint64_t mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(uint64_t mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Atomics

#define OPDOCK_SIM_ATOMIC(name, result)                                  \
  template <class T, class U>                                            \
  inline T name(T* address, U operand) {                                 \
    return opdock_sim::update_atomically(address, [x = T(operand)](T old) { return T(result); }); \
  }
OPDOCK_SIM_ATOMIC(atomicAdd, old + x)
OPDOCK_SIM_ATOMIC(atomicSub, old - x)
OPDOCK_SIM_ATOMIC(atomicExch, x)
OPDOCK_SIM_ATOMIC(atomicMin, x < old ? x : old)
OPDOCK_SIM_ATOMIC(atomicMax, x > old ? x : old)
OPDOCK_SIM_ATOMIC(atomicAnd, old & x)
OPDOCK_SIM_ATOMIC(atomicOr, old | x)
OPDOCK_SIM_ATOMIC(atomicXor, old ^ x)
OPDOCK_SIM_ATOMIC(atomicInc, old >= x ? 0 : old + 1)
template <class T, class U, class V>
inline T atomicCAS(T* address, U expected, V value) {
  opdock_sim::discard_pending_read(address);
  return opdock_sim::update_atomically(address, [=](T old) { return old == T(expected) ? T(value) : old; });
}

// Vectors

#define OPDOCK_SIM_OTHER_VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                    \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                            \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define OPDOCK_SIM_VECTORS(name, T) \
  struct name##3 { T x, y, z; };    \
  OPDOCK_SIM_OTHER_VECTORS(name, T)
OPDOCK_SIM_VECTORS(float, float)
OPDOCK_SIM_VECTORS(double, double)
OPDOCK_SIM_VECTORS(int, int)
OPDOCK_SIM_OTHER_VECTORS(uint, unsigned)  // uint3 is above
OPDOCK_SIM_VECTORS(short, short)
OPDOCK_SIM_VECTORS(ushort, unsigned short)
OPDOCK_SIM_VECTORS(char, signed char)
OPDOCK_SIM_VECTORS(uchar, unsigned char)

// Maths that a host's library lacks. The fast forms are exact here.

template <class A, class B>
inline auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B>
inline auto max(A a, B b) { return b > a || a != a ? b : a; }
template <class T>
inline T __ldg(const T* address) { return *address; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T>
inline T rsqrt(T x) { return 1 / sqrt(x); }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
inline float normcdff(float x) { return float(erfc(-x * M_SQRT1_2) / 2); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rn(float x) { return int(rintf(x)); }
inline int __float_as_int(float x) { return opdock_sim::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return opdock_sim::same_bits<unsigned>(x); }
inline float __int_as_float(int x) { return opdock_sim::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return opdock_sim::same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return opdock_sim::same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return opdock_sim::same_bits<double>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

// NVRTC has no <stdint.h>, so sources declare these themselves, as long long. The host's are long.
#define int64_t opdock_sim_int64_t
#define uint64_t opdock_sim_uint64_t
typedef long long int64_t;
typedef unsigned long long uint64_t;
namespace std {
using ::int64_t, ::uint64_t;
}
