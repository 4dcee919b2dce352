// The elements that a thread handles at once: a few vectors on the CPU, eight floats on a GPU.
//
// The includer defines Floats, Words, kLanes, kVectors, and multiply_add.
#pragma once

#include "../types.h"

namespace opdock::blocks {

constexpr int kPack = kLanes * kVectors;

OPDOCK_INLINE Floats splat(float x) { return x - Floats{}; }  // adding 0 would turn -0 into 0
OPDOCK_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }

struct Pack {
  Floats vectors[kVectors];
};

OPDOCK_INLINE Floats vector_of(const Pack& pack, int k) { return pack.vectors[k]; }
OPDOCK_INLINE Floats vector_of(float x, int) { return splat(x); }

// Applies a function of vectors to packs and floats.
template <class Function, class... Inputs>
OPDOCK_INLINE Pack map(const Function& function, const Inputs&... inputs) {
  Pack result;
  OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k)
    result.vectors[k] = function(vector_of(inputs, k)...);
  return result;
}

OPDOCK_INLINE Pack filled(float x) {
  return map([](Floats each) { return each; }, x);
}

template <class Other>
OPDOCK_INLINE Pack operator+(const Pack& a, const Other& b) {
  return map([](Floats x, Floats y) { return x + y; }, a, b);
}

template <class Other>
OPDOCK_INLINE Pack operator-(const Pack& a, const Other& b) {
  return map([](Floats x, Floats y) { return x - y; }, a, b);
}

template <class Other>
OPDOCK_INLINE Pack operator*(const Pack& a, const Other& b) {
  return map([](Floats x, Floats y) { return x * y; }, a, b);
}

// a * b + c
template <class B, class C>
OPDOCK_INLINE Pack mad(const Pack& a, const B& b, const C& c) {
  return map([](Floats x, Floats y, Floats z) { return multiply_add(x, y, z); }, a, b, c);
}

struct Add {
  template <class F>
  OPDOCK_INLINE F operator()(F a, F b) const {
    return a + b;
  }
};

// A NaN in `b` is passed over.
struct Larger {
  template <class F>
  OPDOCK_INLINE F operator()(F a, F b) const {
    return b > a ? b : a;
  }
};

template <class Join>
OPDOCK_INLINE Floats fold(Pack pack, Join join) {
  OPDOCK_UNROLL for (int k = kVectors - 1; k > 0; --k)
    pack.vectors[k / 2] = join(pack.vectors[k / 2], pack.vectors[k]);
  return pack.vectors[0];
}

}  // namespace opdock::blocks
