// Moves of fp32 vectors, for the matrix products.
#pragma once

#include <opdock/simd.h>

namespace opdock {

OPDOCK_INLINE Floats get(const float* from) { return load(reinterpret_cast<const char*>(from), 0, DType::f32); }
OPDOCK_INLINE void put(float* to, Floats x) { store(reinterpret_cast<char*>(to), 0, DType::f32, x); }

// Interleaves the elements of the first half of the vectors with those of the second.
template <int kCount>
OPDOCK_INLINE void interleave_halves(Floats (&x)[kCount]) {
  Floats zipped[kCount];
  OPDOCK_UNROLL for (int k = 0; k < kCount / 2; ++k)
    zipped[2 * k] = zip_low(x[k], x[k + kCount / 2]), zipped[2 * k + 1] = zip_high(x[k], x[k + kCount / 2]);
  OPDOCK_UNROLL for (int k = 0; k < kCount; ++k) x[k] = zipped[k];
}

}  // namespace opdock
