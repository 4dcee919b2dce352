// A GPU thread's loads and stores of N elements as floats. With N above 1 they are 16 bytes wide,
// and their addresses must be aligned to that.
#pragma once

#include "half.h"

namespace opdock {

#if defined(__CUDACC__) && !defined(__HIP__)
struct alignas(16) Quad {
  u32 x, y, z, w;
};
#else
// clang splits a struct's copy into words. It keeps a vector whole.
typedef u32 QuadWords __attribute__((vector_size(16)));
struct Quad {
  u32 x, y, z, w;
};
#endif

OPDOCK_INLINE Quad load_quad(const char* address) {
#if defined(__CUDACC__) && !defined(__HIP__)
  return *reinterpret_cast<const Quad*>(address);
#else
  const QuadWords words = *reinterpret_cast<const QuadWords*>(address);
  return {words[0], words[1], words[2], words[3]};
#endif
}

OPDOCK_INLINE void store_quad(char* address, Quad q) {
#if defined(__CUDACC__) && !defined(__HIP__)
  *reinterpret_cast<Quad*>(address) = q;
#else
  *reinterpret_cast<QuadWords*>(address) = QuadWords{q.x, q.y, q.z, q.w};
#endif
}

// Elements as they lie in memory. Fetch several tensors' before widening any, and their loads overlap
// even where the dtypes are known only at run time. N is 1, 8, or for fp32 alone 4.
template <int N>
struct Fetched {
  Quad quads[N == 8 ? 2 : 1];
};

template <int N>
OPDOCK_INLINE Fetched<N> fetch(const char* data, i64 index, DType dtype) {
  Fetched<N> fetched{};
  if constexpr (N == 1) {
    fetched.quads[0].x = bit_cast<u32>(load_float(data, index, dtype));
  } else {
    data += index * (N == 4 ? 4 : size_of(dtype));
    fetched.quads[0] = load_quad(data);
    if constexpr (N == 8)
      if (dtype == DType::f32) fetched.quads[1] = load_quad(data + 16);
  }
  return fetched;
}

template <int N>
OPDOCK_INLINE void widen(const Fetched<N>& fetched, DType dtype, float (&x)[N]) {
  if constexpr (N == 1) {
    x[0] = bit_cast<float>(fetched.quads[0].x);
  } else if (N == 4 || dtype == DType::f32) {
    OPDOCK_UNROLL for (int i = 0; i < N; i += 4) {
      const Quad q = fetched.quads[i / 4];
      x[i] = bit_cast<float>(q.x), x[i + 1] = bit_cast<float>(q.y);
      x[i + 2] = bit_cast<float>(q.z), x[i + 3] = bit_cast<float>(q.w);
    }
  } else {
    const Quad q = fetched.quads[0];
    const u32 pairs[4] = {q.x, q.y, q.z, q.w};
    OPDOCK_UNROLL for (int i = 0; i < N; ++i) x[i] = from_bits(pairs[i / 2] >> (i % 2 * 16), dtype);
  }
}

template <int N>
OPDOCK_INLINE void load(const char* data, i64 index, DType dtype, float (&x)[N]) {
  widen(fetch<N>(data, index, dtype), dtype, x);
}

// Two floats as 16-bit ones, rounded as `to_bits` does.
OPDOCK_INLINE u32 to_pair(float low, float high, DType dtype) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && !defined(OPDOCK_DEVICE_HEADER)
  u32 pair;
  if (dtype == DType::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_bits(low, dtype) | to_bits(high, dtype) << 16;
#endif
}

template <int N>
OPDOCK_INLINE void store(char* data, i64 index, DType dtype, const float (&x)[N]) {
  if constexpr (N == 1) {
    store_float(data, index, dtype, x[0]);
  } else if (N == 4 || dtype == DType::f32) {
    OPDOCK_UNROLL for (int i = 0; i < N; i += 4)
      store_quad(data + (index + i) * 4, {bit_cast<u32>(x[i]), bit_cast<u32>(x[i + 1]),
                                          bit_cast<u32>(x[i + 2]), bit_cast<u32>(x[i + 3])});
  } else {
    u32 pairs[4] = {};
    OPDOCK_UNROLL for (int i = 0; i < N; i += 2) pairs[i / 2] = to_pair(x[i], x[i + 1], dtype);
    store_quad(data + index * 2, {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

}  // namespace opdock
