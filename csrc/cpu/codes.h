// Moves codes of 8 or 4 bits between memory and two vectors. No address needs alignment.
#pragma once

#include <opdock/simd.h>

namespace opdock {

constexpr int kCodes = 2 * kLanes;
typedef u8 CodeBytes __attribute__((vector_size(kCodes)));
typedef u16 CodeHalves __attribute__((vector_size(2 * kCodes)));

#if defined(OPDOCK_AVX2)

template <int kBits>
OPDOCK_INLINE void store_codes(u8* to, const Words (&codes)[2]) {
  const __m256i halves = _mm256_packus_epi32(__m256i(codes[0]), __m256i(codes[1]));
  __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  if (kBits == 8) {
    bytes = _mm_shuffle_epi32(bytes, 0xd8);
  } else {
    const __m128i order = _mm_setr_epi8(0, 2, 8, 10, 4, 6, 12, 14, 0, 0, 0, 0, 0, 0, 0, 0);
    bytes = _mm_shuffle_epi8(bytes | _mm_srli_epi16(bytes, 4), order);
  }
  __builtin_memcpy(to, &bytes, kCodes * kBits / 8);
}

template <int kBits>
OPDOCK_INLINE void load_codes(const u8* from, Words (&codes)[2]) {
  OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
    if (kBits == 8) {
      codes[k] = Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from + 8 * k))));
    } else {
      u32 nibbles;
      __builtin_memcpy(&nibbles, from + 4 * k, 4);
      codes[k] = (Words{} + nibbles) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15u;
    }
  }
}

#else

typedef u32 CodeWords __attribute__((vector_size(4 * kCodes)));
typedef u8 CodePairs __attribute__((vector_size(kLanes)));

// Compilers convert well only between neighbouring widths.
template <int kBits>
OPDOCK_INLINE void store_codes(u8* to, const Words (&codes)[2]) {
#if defined(OPDOCK_AVX512)
  if constexpr (kBits == 8) {  // g++ would also store the vectors below on the stack
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + kLanes * k), _mm512_cvtepi32_epi8(__m512i(codes[k])));
    return;
  }
#endif
  CodeWords words;
  __builtin_memcpy(&words, codes, sizeof words);
  const CodeBytes bytes = __builtin_convertvector(__builtin_convertvector(words, CodeHalves), CodeBytes);
  const CodePairs pairs = __builtin_convertvector(Halves(bytes) | Halves(bytes) >> 4, CodePairs);
  if constexpr (kBits == 8) __builtin_memcpy(to, &bytes, sizeof bytes);
  else __builtin_memcpy(to, &pairs, sizeof pairs);
}

template <int kBits>
OPDOCK_INLINE void load_codes(const u8* from, Words (&codes)[2]) {
#if defined(OPDOCK_AVX512)
  if constexpr (kBits == 8) {
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k)
      codes[k] = Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + kLanes * k))));
    return;
  }
#endif
  CodeBytes bytes;
  if constexpr (kBits == 8) {
    __builtin_memcpy(&bytes, from, sizeof bytes);
  } else {
    CodePairs pairs;
    __builtin_memcpy(&pairs, from, sizeof pairs);
    const Halves wide = __builtin_convertvector(pairs, Halves);
    bytes = CodeBytes((wide | wide << 4) & 0x0f0f);
  }
  const CodeWords words = __builtin_convertvector(__builtin_convertvector(bytes, CodeHalves), CodeWords);
  __builtin_memcpy(codes, &words, sizeof words);
}

#endif

// The bytes that hold the first `count` codes.
OPDOCK_INLINE constexpr i64 code_bytes(i64 count, int bits) { return bits == 8 ? count : (count + 1) >> 1; }

}  // namespace opdock
