// Reads and writes one pack of a row, on a GPU.
#pragma once

#include "../memory.h"
#include "at.h"

namespace opdock {

// The same dtype, but hidden from AMD's compiler. That would otherwise test every tensor's dtype
// before the loops, and run out of scalar registers for the answers.
OPDOCK_INLINE DType opaque(DType dtype) {
  int zero = 0;  // and not the dtype itself, which may be in a vector register
#if defined(__HIP__)
  if (!__builtin_constant_p(int(dtype))) asm volatile("" : "+s"(zero));
#endif
  return DType(int(dtype) ^ zero);
}

// The same value. What follows from it is computed here, and not kept in registers from before a loop.
OPDOCK_INLINE u32 afresh(u32 x) {
#if defined(__HIP__)
  asm volatile("" : "+v"(x));
#elif !defined(OPDOCK_DEVICE_HEADER)
  asm volatile("" : "+r"(x));
#endif
  return x;
}
OPDOCK_INLINE int afresh(int x) { return int(afresh(u32(x))); }
OPDOCK_INLINE i64 afresh(i64 x) { return (x & ~i64(~0u)) | afresh(u32(x)); }

OPDOCK_INLINE bool is_whole_and_aligned(At at, const char* data, int alignment) {
  return at.count == kPack && u64(data) % alignment == 0;
}

// A line whose packs a thread has already fetched, where the kernel runs on aligned tensors.
struct KeptLine {
  Line line;
  Fetched<kPack> packs[kMostKeptPacks];

  OPDOCK_INLINE float operator[](i64 column) const { return line[column]; }
};

OPDOCK_INLINE Pack At::load(const KeptLine& kept) const {
  if (slot < 0 || !kept.line.is_aligned) return load(kept.line);
  Pack pack;
  Fetched<kPack> bits = kept.packs[slot];
  if (Quad& q = bits.quads[0]; kept.line.dtype != DType::f32)  // or they would be kept as floats, in twice the room
    q = {afresh(q.x), afresh(q.y), afresh(q.z), afresh(q.w)};
  widen(bits, kept.line.dtype, pack.vectors);
  return pack;
}

OPDOCK_INLINE Pack At::load(Line line) const {
  line.dtype = opaque(line.dtype);
  const char* data = line.data + column * size_of(line.dtype);
  Pack pack = filled(0);
  if ((is_whole && line.is_aligned) || is_whole_and_aligned(*this, data, 16)) {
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

OPDOCK_INLINE void At::store(Line line, const Pack& values) const {
  Pack pack = values;
  line.dtype = opaque(line.dtype);
  char* data = line.data + column * size_of(line.dtype);
  if ((is_whole && line.is_aligned) || is_whole_and_aligned(*this, data, 16))
    return opdock::store(data, 0, line.dtype, pack.vectors);
  OPDOCK_NO_UNROLL for (int done = 0; done < count; ++done) {
    const float one[1] = {pack.vectors[0]};
    opdock::store(data, done, line.dtype, one);
    OPDOCK_UNROLL for (int k = 1; k < kPack; ++k) pack.vectors[k - 1] = pack.vectors[k];
  }
}

OPDOCK_INLINE Pack At::store_sum(Line line, const Pack& a, const Pack& b) const {
  const Pack sum = a + b;
  store(line, sum);
  const DType dtype = opaque(line.dtype);
  if (dtype == DType::f32) return sum;
  return map([dtype](float x) { return from_bits(to_pair(x, 0, dtype), dtype); }, sum);
}

OPDOCK_INLINE Pack At::fill_tail(Pack pack, float other, i64 end) const {
  const int kept = end - column < count ? int(end - column) : count;
  OPDOCK_UNROLL for (int k = 0; k < kPack; ++k)
    pack.vectors[k] = k < kept ? pack.vectors[k] : other;
  return pack;
}

OPDOCK_INLINE Pack At::masked_fill(Line flags, Pack pack, float other) const {
  const char* data = flags.data + column;
  u64 bytes = 0;
  if (is_whole_and_aligned(*this, data, 8)) bytes = *reinterpret_cast<const u64*>(data);
  else
    OPDOCK_NO_UNROLL for (int k = 0; k < count; ++k) bytes |= u64(u8(data[k])) << 8 * k;
  OPDOCK_UNROLL for (int k = 0; k < kPack; ++k)
    if (u8(bytes >> 8 * k)) pack.vectors[k] = other;
  return pack;
}

OPDOCK_INLINE void At::prefetch(const Matrix&, i64) const {}  // other warps keep memory busy

}  // namespace opdock
