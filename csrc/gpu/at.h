// Reads and writes one pack of a row. csrc/cpu/at.h offers the same.
#pragma once

#include "memory.h"

namespace opdock::blocks {

using Floats = float;
using Words = u32;
constexpr int kLanes = 1, kVectors = 8;

#if defined(__CUDACC__) && !defined(__HIP__)
OPDOCK_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
#else
OPDOCK_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif

// The same dtype, but hidden from AMD's compiler. That would otherwise test every tensor's dtype
// before the loops, and run out of scalar registers for the answers.
OPDOCK_INLINE DType opaque(DType dtype) {
  int number = int(dtype);
#if defined(__HIP__)
  asm volatile("" : "+s"(number));
#endif
  return DType(number);
}

OPDOCK_INLINE float evens(float a, float) { return a; }
OPDOCK_INLINE float odds(float, float b) { return b; }
OPDOCK_INLINE float zip_low(float a, float) { return a; }
OPDOCK_INLINE float zip_high(float, float b) { return b; }

}  // namespace opdock::blocks

#include <opdock/blocks/layout.h>
#include <opdock/blocks/pack.h>

namespace opdock::blocks {

// The `count` elements from `column` on. The rest of a pack reads as 0, and is never written.
struct At {
  i64 column;
  int count;

  OPDOCK_INLINE Pack load(Line line) const {
    line.dtype = opaque(line.dtype);
    const char* data = line.data + column * size_of(line.dtype);
    Pack pack = filled(0);
    if (is_wide(data, 16)) {
      opdock::load(data, 0, line.dtype, pack.vectors);
      return pack;
    }
    // Registers cannot be indexed, so elements are shifted in. Unrolling would spill.
    OPDOCK_NO_UNROLL for (int left = count - 1; left >= 0; --left) {
      float one[1];
      opdock::load(data, left, line.dtype, one);
      OPDOCK_UNROLL for (int k = kPack - 1; k > 0; --k) pack.vectors[k] = pack.vectors[k - 1];
      pack.vectors[0] = one[0];
    }
    return pack;
  }

  OPDOCK_INLINE void store(Line line, Pack pack) const {
    line.dtype = opaque(line.dtype);
    char* data = line.data + column * size_of(line.dtype);
    if (is_wide(data, 16)) return opdock::store(data, 0, line.dtype, pack.vectors);
    OPDOCK_NO_UNROLL for (int done = 0; done < count; ++done) {
      const float one[1] = {pack.vectors[0]};
      opdock::store(data, done, line.dtype, one);
      OPDOCK_UNROLL for (int k = 1; k < kPack; ++k) pack.vectors[k - 1] = pack.vectors[k];
    }
  }

  // Stores a + b, and returns it as it was rounded. A 16-bit line has the dtype of both.
  OPDOCK_INLINE Pack store_sum(Line line, const Pack& a, const Pack& b) const {
    const Pack sum = a + b;
    store(line, sum);
    const DType dtype = opaque(line.dtype);
    if (dtype == DType::f32) return sum;
    return map([dtype](float x) { return widen(narrow(x, dtype), dtype); }, sum);
  }

  // `other` in place of whatever lies past the row's end, or from column `end` on.
  OPDOCK_INLINE Pack keep(Pack pack, float other, i64 end = ~0ull >> 1) const {
    const int kept = end - column < count ? int(end - column) : count;
    OPDOCK_UNROLL for (int k = 0; k < kPack; ++k)
      pack.vectors[k] = k < kept ? pack.vectors[k] : other;
    return pack;
  }

  // `other` wherever a bool is true.
  OPDOCK_INLINE Pack unless(Line flags, Pack pack, float other) const {
    const char* data = flags.data + column;
    u64 bytes = 0;
    if (is_wide(data, 8)) bytes = *reinterpret_cast<const u64*>(data);
    else
      OPDOCK_NO_UNROLL for (int k = 0; k < count; ++k) bytes |= u64(u8(data[k])) << 8 * k;
    OPDOCK_UNROLL for (int k = 0; k < kPack; ++k)
      if (u8(bytes >> 8 * k)) pack.vectors[k] = other;
    return pack;
  }

  OPDOCK_INLINE void prefetch(const Matrix&, i64) const {}  // other warps keep memory busy

 private:
  OPDOCK_INLINE bool is_wide(const char* data, int alignment) const {
    return count == kPack && u64(data) % alignment == 0;
  }
};

}  // namespace opdock::blocks
