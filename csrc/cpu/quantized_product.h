// Multiplies a few fp32 vectors by a packed matrix, which it reads once, in the order of memory.
// Weights are decoded in registers, and the inputs keep all their bits.
#pragma once

#include <opdock/parallel.h>
#include <opdock/rows/cpu_lanes.h>

#include "common/packed_matrix.h"
#include "vectors.h"

namespace opdock {
namespace packed {

typedef i32 Integers __attribute__((vector_size(4 * kLanes)));
constexpr int kBlockVectors = kBlockCodes / kLanes;
// In bytes. The processor's own prefetcher stops at the end of each page.
constexpr int kAhead = 2048;

OPDOCK_INLINE Floats repeated(const char* address) {
  float x;
  __builtin_memcpy(&x, address, sizeof x);
  return x - Floats{};
}

// A block of 4-bit codes is four words. Shifting them gives the first code of each word, then the
// second of each, and so on. It is cheaper to put the inputs in that order once.
OPDOCK_INLINE Words four_words(const u8* from) {
#if defined(OPDOCK_AVX512)
  return Words(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(OPDOCK_AVX2)
  return Words(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#else
  Words words;
  for (int k = 0; k < kLanes / 4; ++k) __builtin_memcpy(reinterpret_cast<char*>(&words) + 16 * k, from, 16);
  return words;
#endif
}

constexpr u32 nibble_shift(int lane) { return lane / 4 * 4; }

OPDOCK_INLINE Integers signed_bytes(const u8* from) {
#if defined(OPDOCK_AVX512)
  return Integers(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(OPDOCK_AVX2)
  return Integers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  return Integers(load_bytes(reinterpret_cast<const char*>(from)) << 24) >> 24;
#endif
}

// Decodes the blocks of one group.
template <int kBits, bool kSymmetric>
struct Decoder {
  Floats scale, offset;

  // Vector k of a block's codes.
  static OPDOCK_INLINE Floats codes(const u8* block, int k) {
    Integers whole;
    if constexpr (kBits == 8) {
      const u8* const from = block + k * kLanes;
      whole = kSymmetric ? signed_bytes(from) : Integers(load_bytes(reinterpret_cast<const char*>(from)));
    } else {
      const Words top = four_words(block) << (u32(28 - k * kLanes) - Words{OPDOCK_ALL_LANES(nibble_shift)});
      whole = kSymmetric ? Integers(top) >> 28 : Integers(top >> 28);
    }
    return __builtin_convertvector(whole, Floats);
  }

  OPDOCK_INLINE Floats scaled(Floats codes) const { return kSymmetric ? codes * scale : multiply_add(codes, scale, offset); }

#if defined(OPDOCK_AVX512)
  // A vector holds all 16 values of a 4-bit group, and a permutation reads only an index's low 4 bits.
  static constexpr bool kHasTable = kBits == 4;
#else
  static constexpr bool kHasTable = false;
#endif

  OPDOCK_INLINE Floats weights(const u8* block, int k) const {
#if defined(OPDOCK_AVX512)
    if constexpr (kHasTable) {
      constexpr Floats kSigned{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
      constexpr Floats kUnsigned{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const Words index = four_words(block) >> (u32(k * kLanes) + Words{OPDOCK_ALL_LANES(nibble_shift)});
      return _mm512_permutexvar_ps(__m512i(index), scaled(kSymmetric ? kSigned : kUnsigned));
    }
#endif
    return scaled(codes(block, k));
  }
};

// Partial sums for each input: in all, enough to hide the latency of a multiply-add.
template <int kInputs>
constexpr int kChains = kInputs == 1 ? 4 : kLanes == 16 || kInputs == 2 ? 2 : 1;

// Adds the products of kCount codes of one group, to the chains from `chain` on.
template <int kCount, int kBits, bool kSymmetric, int kInputs>
OPDOCK_INLINE void add_products(Floats (&sums)[kInputs][kChains<kInputs>], int chain,
                                Decoder<kBits, kSymmetric> decoder, const u8* codes, const float* x, i64 columns) {
  constexpr int kVectorCount = kCount / kLanes;
  const auto block = [codes](int k) { return codes + k / kBlockVectors * (kBlockCodes * kBits / 8); };
  if constexpr (kInputs == 1 && kSymmetric && !Decoder<kBits, kSymmetric>::kHasTable) {  // scale the sum, not each code
    Floats sum = decoder.codes(codes, 0) * get(x);
    OPDOCK_UNROLL for (int k = 1; k < kVectorCount; ++k)
      sum = multiply_add(decoder.codes(block(k), k % kBlockVectors), get(x + k * kLanes), sum);
    Floats& total = sums[0][chain % kChains<1>];
    total = multiply_add(sum, decoder.scale, total);
  } else {
    OPDOCK_UNROLL for (int k = 0; k < kVectorCount; ++k) {
      const Floats weights = decoder.weights(block(k), k % kBlockVectors);
      OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) {
        Floats& sum = sums[m][(chain + k) % kChains<kInputs>];
        sum = multiply_add(weights, get(x + m * columns + k * kLanes), sum);
      }
    }
  }
}

// A row multiplier leaves in totals[m][r] a vector whose lanes add up to the product of row
// `first + r` and input m.
using RowMultiplier = void (*)(const PackedMatrix& w, i64 first, int count, const float* inputs, Floats (*totals)[kLanes]);

template <int kCount>
OPDOCK_INLINE Floats total_of(const Floats (&sums)[kCount]) {
  Floats total = sums[0];
  OPDOCK_UNROLL for (int k = 1; k < kCount; ++k) total += sums[k];
  return total;
}

template <int kBits, bool kSymmetric, int kInputs>
void multiply_rows(const PackedMatrix& w, i64 first, int count, const float* inputs, Floats (*totals)[kLanes]) {
  const i64 columns = w.columns, group_size = w.group_size, start = first * columns;
  const u8* codes = w.codes + start / (8 / kBits);
  const char* scale = w.scales + start / group_size * 4;
  const char* offset = kSymmetric ? nullptr : w.offsets + start / group_size * 4;
  i64 left = group_size - start % group_size;
  for (int row = 0; row < count; ++row) {
    Floats sums[kInputs][kChains<kInputs>] = {};
    const float *x = inputs, *const end = x + columns;
    const auto add_block = [&](int chain) __attribute__((always_inline)) {
      const Decoder<kBits, kSymmetric> decoder{repeated(scale), kSymmetric ? Floats{} : repeated(offset)};
      add_products<kBlockCodes>(sums, chain, decoder, codes, x, columns);
      x += kBlockCodes, codes += kBlockCodes * kBits / 8;
      if (!(left -= kBlockCodes)) left = group_size, scale += 4, offset += kSymmetric ? 0 : 4;
    };
    __builtin_prefetch(scale + kAhead / 4);
    if (!kSymmetric) __builtin_prefetch(offset + kAhead / 4);
    do {
      __builtin_prefetch(codes + kAhead);
      add_block(0);
      if (kInputs == 1 && x != end) add_block(2);
    } while (x != end);
    OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) totals[m][row] = total_of(sums[m]);
  }
}

// The usual case in generation: one input, and small symmetric groups that end where rows do. A
// group is so few instructions that counting blocks, or even looping over groups, would show.
template <int kBits, int kGroup>
void multiply_usual_rows(const PackedMatrix& w, i64 first, int count, const float* input, Floats (*totals)[kLanes]) {
  constexpr int kBytes = kGroup * kBits / 8, kStep = kLanes == 16 ? 192 : 64;
  const i64 columns = w.columns;
  const u8* codes = w.codes + first * columns / (8 / kBits);
  const char* scale = w.scales + first * columns / kGroup * 4;
  const float *const rest = input + columns / kStep * kStep, *const end = input + columns;
  for (int row = 0; row < count; ++row) {
    Floats sums[1][kChains<1>] = {};
    const float* x = input;
    const auto add_group = [&](int k) __attribute__((always_inline)) {
      if (k * kBytes % 64 == 0) __builtin_prefetch(codes + k * kBytes + kAhead);
      const Decoder<kBits, true> decoder{repeated(scale + 4 * k), {}};
      add_products<kGroup>(sums, k * kGroup / 16, decoder, codes + k * kBytes, x + k * kGroup, columns);
    };
    for (; x != rest; x += kStep, codes += kStep / kGroup * kBytes, scale += kStep / kGroup * 4) {
      __builtin_prefetch(scale + kAhead / 4);
      OPDOCK_UNROLL for (int k = 0; k < kStep / kGroup; ++k) add_group(k);
    }
    if constexpr (kStep > kGroup)
      for (; x != end; x += kGroup, codes += kBytes, scale += 4) add_group(0);
    totals[0][row] = total_of(sums[0]);
  }
}

// Lane r of the result is the sum of the lanes of x[r].
template <int kCount = kLanes>
OPDOCK_INLINE Floats sum_of_each(const Floats* x) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    const Floats low = sum_of_each<kCount / 2>(x), high = sum_of_each<kCount / 2>(x + kCount / 2);
    return evens(low, high) + odds(low, high);
  }
}

constexpr int kMostInputs = 4;

// For 1, 2 and 4 inputs.
struct RowMultipliers {
  RowMultiplier by_inputs[3];
};

template <int kBits>
OPDOCK_INLINE RowMultipliers multipliers(const PackedMatrix& w) {
  if (w.offsets) return {{multiply_rows<kBits, false, 1>, multiply_rows<kBits, false, 2>, multiply_rows<kBits, false, 4>}};
  RowMultiplier for_one = multiply_rows<kBits, true, 1>;
  if (w.group_size == 64 && w.columns % 64 == 0) for_one = multiply_usual_rows<kBits, 64>;
  if (w.group_size == 32 && kBits == 4) for_one = multiply_usual_rows<4, 32>;
  return {{for_one, multiply_rows<kBits, true, 2>, multiply_rows<kBits, true, 4>}};
}

}  // namespace packed

// Widens whole blocks of inputs, in the order that `multiply_packed` reads them. fp32 may stay in place.
inline void arrange(const char* x, DType dtype, i64 count, i64 bits, float* to) {
  for (i64 i = 0; i < count; i += kLanes) put(to + i, load(x, i, dtype));
  if (bits == 8) return;
  for (float* block = to; block < to + count; block += kBlockCodes) {
    constexpr int kCount = packed::kBlockVectors;
    Floats parts[kCount];
    OPDOCK_UNROLL for (int k = 0; k < kCount; ++k) parts[k] = get(block + k * kLanes);
    interleave_halves(parts), interleave_halves(parts);  // which interleaves the four runs of eight
    OPDOCK_UNROLL for (int k = 0; k < kCount; ++k) put(block + k * kLanes, parts[k]);
  }
}

// out[m * out_stride + r - begin] becomes the product of row r and input m, for r in [begin, end).
// The inputs come from `arrange`, and lie end to end. No result depends on `begin` or `end`.
__attribute__((noinline)) inline void multiply_packed(const PackedMatrix& w, i64 begin, i64 end, const float* arranged,
                                                      i64 inputs, float* out, i64 out_stride) {
  using namespace packed;
  const RowMultipliers multiply = w.bits == 8 ? multipliers<8>(w) : multipliers<4>(w);
  Floats totals[kMostInputs][kLanes];
  for (i64 first = begin; first < end; first += kLanes) {
    const int count = end - first < kLanes ? int(end - first) : kLanes;
    // Later inputs find these rows in the cache.
    for (i64 input = 0; input < inputs;) {
      const int power = inputs - input >= 4 ? 2 : inputs - input >= 2;
      multiply.by_inputs[power](w, first, count, arranged + input * w.columns, totals);
      for (int m = 0; m < 1 << power; ++m, ++input) {
        for (int row = count; row < kLanes; ++row) totals[m][row] = Floats{};
        const Floats results = sum_of_each(totals[m]);
        float* const to = out + input * out_stride + (first - begin);
        if (count == kLanes) put(to, results);
        else __builtin_memcpy(to, &results, count * sizeof(float));
      }
    }
  }
}

// Starts to fetch a run of rows, as far as `multiply_packed` itself then looks ahead.
inline void prefetch_rows(const PackedMatrix& w, i64 row) {
  const i64 start = row * w.columns, group = start / w.group_size;
  for (int k = 0; k < packed::kAhead / 4; k += 64) {
    __builtin_prefetch(w.scales + 4 * group + k);
    if (w.offsets) __builtin_prefetch(w.offsets + 4 * group + k);
  }
  for (int k = 0; k < packed::kAhead; k += 64) __builtin_prefetch(w.codes + start * w.bits / 8 + k);
}

// Calls body(begin, end) on runs that cover the rows, and start at multiples of 16. A run starts with
// a wait for memory, so each thread gets one, unless there is enough work to balance.
template <class Body>
void share_rows(const Threads& threads, i64 rows, i64 row_bytes, const Body& body) {
  constexpr i64 kLeastBytes = 16 << 10, kLongBytes = 256 << 10;
  const i64 bytes = rows * row_bytes, sixteens = (rows + 15) / 16;
  i64 runs = bytes / kLeastBytes;
  if (runs >= threads.count) runs = threads.count * (1 + bytes / (threads.count * kLongBytes));
  runs = runs < 1 ? 1 : runs < sixteens ? runs : sixteens;
  parallel_for(threads, runs, 1, [&](i64 first, i64 last) {
    body(first * sixteens / runs * 16, last == runs ? rows : last * sixteens / runs * 16);
  });
}

}  // namespace opdock
