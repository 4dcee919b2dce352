// What a row kernel's optional `describe(tensors)` is given, on a GPU.
//
// A first call finds out whether the tensors are aligned and alike. If so, a second writes that into a
// copy of the arguments as constants, and the compiler drops every test of them from the loops.
#pragma once

#include "layout.h"

namespace opdock {

OPDOCK_INLINE u64 address_bits(const Matrix& m) { return u64(m.data) | m.bytes_apart; }
OPDOCK_INLINE u64 address_bits(const Strided& s) {
  return u64(s.data) | s.bytes_apart.outer | s.bytes_apart.middle | s.bytes_apart.inner;
}

struct TensorCheck {
  bool passes = true, has_dtype = false;
  DType dtype = DType::f32;

  template <class First, class... Rest>
  OPDOCK_INLINE void alike(const First& first, const Rest&... rest) {
    require(!has_dtype || dtype == DType(first.dtype));
    dtype = DType(first.dtype), has_dtype = true;
    require(((!rest || rest.dtype == first.dtype) && ...));
    others(first, rest...);
  }
  template <class... Tensors>
  OPDOCK_INLINE void others(const Tensors&... tensors) {
    require((address_bits(tensors) | ...) % 16 == 0);
  }
  template <class... Tensors>
  OPDOCK_INLINE void column_sums(const Tensors&... tensors) {
    others(tensors...);
  }
  OPDOCK_INLINE void require(bool holds) { passes &= holds; }
};

struct TensorFacts {
  DType dtype;
  int sums = 0;

  template <class... Tensors>
  OPDOCK_INLINE void alike(Tensors&... tensors) const {
    ((tensors.dtype = i32(dtype), tensors.flags = kAligned), ...);
  }
  template <class... Tensors>
  OPDOCK_INLINE void others(Tensors&... tensors) const {
    ((tensors.flags = kAligned), ...);
  }
  // Registers hold the totals of the first two.
  template <class... Tensors>
  OPDOCK_INLINE void column_sums(Tensors&... tensors) {
    ((tensors.flags = kAligned | (sums == 0 ? kFirstSums : sums == 1 ? kSecondSums : 0), ++sums), ...);
  }
  OPDOCK_INLINE void require(bool) const {}
};

template <class Arguments, class = void>
struct IsDescribed { static constexpr bool value = false; };
template <class Arguments>
struct IsDescribed<Arguments, decltype(void(&Arguments::template describe<TensorCheck>))> {
  static constexpr bool value = true;
};

}  // namespace opdock
