// A team of threads takes each group, and keeps its first 2,048 elements in registers. It reads any
// others twice, the second time from the cache.
#include <opdock/memory.h>
#include <opdock/reduce.h>

#include "common/quantize.h"

OPDOCK_REVISION(1)

using namespace opdock;

namespace {

constexpr int kOctet = 8;  // the elements that a thread takes at once

// A minimum and a maximum, as `in_order` maps them to integers.
struct Extremes {
  i32 low, high;
};

struct Widest {
  OPDOCK_INLINE Extremes operator()(Extremes a, Extremes b) const {
    return {b.low < a.low ? b.low : a.low, b.high > a.high ? b.high : a.high};
  }
};

// The threads for one group: a power of two, up to the whole block.
OPDOCK_INLINE int team_size(i64 group_size) {
  int size = 1;
  while (size < kThreads && size * kOctet < group_size) size *= 2;
  return size;
}

// One thread's share of a group: N elements from `first` on, and every `stride` after them.
struct Share {
  i64 first, end;
  int stride;
};

// Leaves the share's first elements in `first`.
template <int N>
OPDOCK_INLINE void scan(const Quantization& q, Share share, Extremes& found, float (&first)[N]) {
  for (i64 i = share.first; i < share.end; i += share.stride) {
    float x[N];
    load(q.values, i, DType(q.dtype), x);
    OPDOCK_UNROLL for (int k = 0; k < N; ++k) {
      first[k] = i == share.first ? x[k] : first[k];
      const i32 key = in_order<32>(bit_cast<i32>(x[k]));
      found = Widest{}(found, {key, key});
    }
  }
}

struct Encoder {
  Encoding<float, u32> encoding;
  bool is_stochastic;
  float top;
  u32 key;

  OPDOCK_INLINE u32 operator()(float x, i64 element) const {
    return is_stochastic ? encode_stochastically(x, encoding, top, noise(key, u32(element)))
                         : encode(x, encoding);
  }
};

// `x` comes with the share's first elements.
OPDOCK_INLINE void write_octets(const Quantization& q, Share share, const Encoder& encoder, float (&x)[kOctet]) {
  const int bits = int(q.bits);
  for (i64 i = share.first; i < share.end; i += share.stride) {
    u32 halves[2] = {};
    if (i != share.first) load(q.values, i, DType(q.dtype), x);
    OPDOCK_UNROLL for (int k = 0; k < kOctet; ++k) halves[k / 4] |= encoder(x[k], i + k) << (k % 4 * bits);
    if (bits == 8) *reinterpret_cast<u64*>(q.codes + i) = u64(halves[1]) << 32 | halves[0];
    else *reinterpret_cast<u32*>(q.codes + (i >> 1)) = halves[1] << 16 | halves[0];
  }
}

// For what cannot be read 16 bytes at a time. A thread writes whole bytes.
OPDOCK_INLINE void write_bytes(const Quantization& q, Share share, const Encoder& encoder) {
  const bool is_pair = q.bits == 4;
  for (i64 i = share.first; i < share.end; i += share.stride) {
    float x[1];
    load(q.values, i, DType(q.dtype), x);
    u32 byte = encoder(x[0], i);
    if (is_pair && i + 1 < share.end) {
      load(q.values, i + 1, DType(q.dtype), x);
      byte |= encoder(x[0], i + 1) << 4;
    }
    q.codes[i >> is_pair] = u8(byte);
  }
}

}  // namespace

OPDOCK_KERNEL_UP_TO(kThreads) opdock_quantize(const Quantization q) {
  const int team = team_size(q.group_size), teams = kThreads / team, member = thread_index() % team;
  const int bits = int(q.bits), in_a_byte = bits == 4 ? 2 : 1;
  const bool symmetric = !q.offsets;
  const bool is_aligned = q.group_size % kOctet == 0 && (u64(q.values) | u64(q.codes)) % 16 == 0;
  const u32 key = key_of(q.seed);
  const i64 groups = group_count(q);
  for (i64 first = i64(block_index()) * teams; first < groups; first += i64(block_count<kThreads>()) * teams) {
    // A team beyond the last group gets an empty group, since it must still join the shuffles.
    const i64 group = first + thread_index() / team;
    const i64 begin = lesser(group * q.group_size, q.count), end = lesser(begin + q.group_size, q.count);
    const i64 rest = is_aligned ? end - ((end - begin) & (kOctet - 1)) : begin;
    const Share octets{begin + member * kOctet, rest, team * kOctet};

    Extremes found{0x7fffffff, -0x7fffffff - 1};
    float kept[kOctet] = {}, unused[1] = {};
    scan(q, octets, found, kept);
    scan(q, {rest + member, end, team}, found, unused);
    found = team_reduce(found, team, Widest{});

    float scale, offset;
    const float low = bit_cast<float>(in_order<32>(found.low));
    const float high = bit_cast<float>(in_order<32>(found.high));
    const Encoder encoder{encoding_of<float, u32>(low, high, bits, symmetric, scale, offset),
                          q.seed != nullptr, float(top_code(bits, symmetric)), key};
    if (member == 0 && group < groups) {
      reinterpret_cast<float*>(q.scales)[group] = scale;
      if (!symmetric) reinterpret_cast<float*>(q.offsets)[group] = offset;
    }
    write_octets(q, octets, encoder, kept);
    write_bytes(q, {rest + member * in_a_byte, end, team * in_a_byte}, encoder);
  }
}
