// On a GPU a vector is one float. cpu_lanes.h has the same names.
#pragma once

#include "../device.h"
#include "../maths.h"

namespace opdock {

using Floats = float;
using Words = u32;
constexpr int kLanes = 1, kVectors = 8;

#if defined(__CUDACC__) && !defined(__HIP__)
OPDOCK_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
#else
OPDOCK_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif

// The card's own instructions, which are good to 2 units in the last place, and flush subnormals.
#if defined(OPDOCK_DEVICE_HEADER)
OPDOCK_INLINE float fast_exp2(float x) { return exp2f(x); }
OPDOCK_INLINE float fast_reciprocal(float x) { return 1 / x; }
#elif defined(__HIP__)
OPDOCK_INLINE float fast_exp2(float x) { return __builtin_exp2f(x); }
OPDOCK_INLINE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
#else
OPDOCK_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
OPDOCK_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

OPDOCK_INLINE u32 lane_indices() { return 0; }
OPDOCK_INLINE float evens(float a, float) { return a; }
OPDOCK_INLINE float odds(float, float b) { return b; }
OPDOCK_INLINE float zip_low(float a, float) { return a; }
OPDOCK_INLINE float zip_high(float, float b) { return b; }

}  // namespace opdock
