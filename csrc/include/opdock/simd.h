// Vectors for the CPU. Arithmetic comes from the compiler's vector types. An instruction level
// supplies only its width, a square root, and conversions between 16 and 32 bits.
#pragma once

#include "detail/f16.h"
#include "rounding.h"

#if OPDOCK_GPU
#error "this header is for the CPU; include it under #if !OPDOCK_GPU"
#endif

#if defined(OPDOCK_PORTABLE)
#define OPDOCK_LANES OPDOCK_PORTABLE
#elif defined(__AVX512F__)
#define OPDOCK_AVX512
#define OPDOCK_LANES 16
#include <immintrin.h>
#elif defined(__AVX2__)
#define OPDOCK_AVX2
#define OPDOCK_LANES 8
#include <immintrin.h>
#elif defined(__aarch64__)
#define OPDOCK_NEON
#define OPDOCK_LANES 4
#include <arm_neon.h>
#else
#define OPDOCK_LANES 4
#endif

namespace opdock {

constexpr int kLanes = OPDOCK_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef u32 Words __attribute__((vector_size(4 * kLanes)));
typedef u16 Halves __attribute__((vector_size(2 * kLanes)));

OPDOCK_INLINE double square_root(double x) { return __builtin_sqrt(x); }

#if defined(OPDOCK_AVX512)

OPDOCK_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
OPDOCK_INLINE Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
OPDOCK_INLINE Halves top_halves(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x >> 16))); }
OPDOCK_INLINE Floats from_f16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
OPDOCK_INLINE Halves to_f16(Floats x) { return Halves(_mm512_cvtps_ph(x, 0)); }

#elif defined(OPDOCK_AVX2)

OPDOCK_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
OPDOCK_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
OPDOCK_INLINE Halves top_halves(Words x) {
  const __m256i low = __m256i(x >> 16);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
OPDOCK_INLINE Floats from_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
OPDOCK_INLINE Halves to_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, 0)); }

#elif defined(OPDOCK_NEON)

OPDOCK_INLINE Floats square_root(Floats x) { return Floats(vsqrtq_f32(float32x4_t(x))); }
OPDOCK_INLINE Words widen(Halves x) { return Words(vmovl_u16(uint16x4_t(x))); }
OPDOCK_INLINE Halves top_halves(Words x) { return Halves(vshrn_n_u32(uint32x4_t(x), 16)); }
OPDOCK_INLINE Floats from_f16(Halves x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
OPDOCK_INLINE Halves to_f16(Floats x) { return Halves(vcvt_f16_f32(float32x4_t(x))); }

#else

OPDOCK_INLINE Floats square_root(Floats x) {
#if __clang_major__ >= 18
  return __builtin_elementwise_sqrt(x);
#elif defined(__SSE__) && OPDOCK_LANES == 4
  return __builtin_ia32_sqrtps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}
OPDOCK_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
OPDOCK_INLINE Halves top_halves(Words x) { return __builtin_convertvector(x >> 16, Halves); }
OPDOCK_INLINE Floats from_f16(Halves x) { return soft_f16::widen<Floats>(widen(x)); }
OPDOCK_INLINE Halves to_f16(Floats x) { return top_halves(soft_f16::narrow<Words>(x)); }

#endif

// In each lane, the low half of `low` and the high half of `high`.
OPDOCK_INLINE Words join_halves(Words low, Words high) {
#if defined(OPDOCK_AVX2)
  return Words(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
#else
  return (low & 0xffffu) | (high & 0xffff0000u);
#endif
}

OPDOCK_INLINE Words lane_indices() {
  Words indices{};
  for (int i = 0; i < kLanes; ++i) indices[i] = u32(i);
  return indices;
}

// Fetches ahead across page boundaries, where the hardware's prefetcher stops. It never faults.
OPDOCK_INLINE void prefetch(const char* data, i64 index, DType dtype) {
  constexpr u64 kAhead = kLanes == 16 ? 1024 : 384;
  __builtin_prefetch(data + index * size_of(dtype) + kAhead);
}

// Reads elements [index, index + kLanes). Addresses need no alignment.
OPDOCK_INLINE Floats load(const char* data, i64 index, DType dtype) {
  if (dtype == DType::f32) {
    Floats x;
    __builtin_memcpy(&x, data + index * 4, sizeof x);
    return x;
  }
  Halves x;
  __builtin_memcpy(&x, data + index * 2, sizeof x);
  return dtype == DType::bf16 ? Floats(widen(x) << 16) : from_f16(x);
}

// Rounds to the nearest, ties to even.
OPDOCK_INLINE void store(char* data, i64 index, DType dtype, Floats x) {
  if (dtype == DType::f32) {
    __builtin_memcpy(data + index * 4, &x, sizeof x);
    return;
  }
  const Words quiet_nan = Words{} + 0x7fc00000u;
  const Halves narrow = dtype == DType::f16
                            ? to_f16(x)
                            : top_halves(x == x ? round_to_bf16_bits(Words(x)) : quiet_nan);
  __builtin_memcpy(data + index * 2, &narrow, sizeof narrow);
}

// Reads 2 * kLanes elements of bf16.
OPDOCK_INLINE void load_bf16_pairs(const char* data, i64 index, Floats& even, Floats& odd) {
  const Words pairs = Words(load(data + index * 2, 0, DType::f32));
  even = Floats(pairs << 16);
  odd = Floats(pairs & 0xffff0000u);
}

// Only for values computed from bf16 alone, whose NaNs have no low bits that rounding could carry
// out of. `exact` says that they need no rounding.
OPDOCK_INLINE void store_bf16_pairs(char* data, i64 index, Floats even, Floats odd, bool exact) {
  typedef u16 Pairs __attribute__((vector_size(4 * kLanes)));
  Pairs kept = Pairs(join_halves(Words(even) >> 16, Words(odd)));
  if (!exact) {
    // Rounds both halves at once: up if the rest is above a half, or is a half and `kept` is odd.
    typedef short Signed __attribute__((vector_size(4 * kLanes)));
    const Pairs rest = Pairs(join_halves(Words(even), Words(odd) << 16));
    kept -= Pairs(Signed((rest | (kept & 1)) ^ 0x8000) > 0);
  }
  store(data + index * 2, 0, DType::f32, Floats(kept));
}

}  // namespace opdock
