// Quantizes a batch of groups at a time: their extremes, all their scales in one vector, and then
// their codes, while the values are still in the cache.
#include <opdock/huge_pages.h>
#include <opdock/parallel.h>

#include "codes.h"
#include "common/quantize.h"
#include "extremes.h"

OPDOCK_REVISION(1)

using namespace opdock;

namespace {

using Encodings = Encoding<Floats, Words>;
constexpr i64 kBatchElements = 4096, kGrainElements = 32768;

// Stores the scales and offsets of the groups in [begin, end). Lane k of the result is for group k.
template <class I, bool kSymmetric>
__attribute__((noinline)) Encodings measure(const Quantization& q, i64 group, i64 begin, i64 end) {
  Floats low, high, scales, offsets;
  find_extremes<I, kSymmetric>(q.values + begin * sizeof(I), DType(q.dtype), end - begin, q.group_size, low, high);
  const Encodings all = encoding_of<Floats, Words>(low, high, int(q.bits), kSymmetric, scales, offsets);
  const auto keep = [&](char* column, Floats x) {
    if (end - begin == kLanes * q.group_size) store(column, group, DType::f32, x);
    else __builtin_memcpy(column + group * 4, &x, ((end - begin - 1) / q.group_size + 1) * 4);
  };
  keep(q.scales, scales);
  if (!kSymmetric) keep(q.offsets, offsets);
  return all;
}

struct Rounding {
  bool is_stochastic;
  float top;
  u32 key;
};

template <int kBits>
OPDOCK_INLINE void encode_stride(const char* values, DType dtype, u8* to, i64 element,
                                 const Encodings& encoding, Rounding rounding) {
  Words codes[2];
  OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
    const Floats x = load(values, k * kLanes, dtype);
    const Words elements = lane_indices() + u32(element + k * kLanes);
    codes[k] = rounding.is_stochastic ? encode_stochastically(x, encoding, rounding.top - Floats{},
                                                              noise(rounding.key, elements))
                                      : encode(x, encoding);
  }
  store_codes<kBits>(to, codes);
}

// The last few elements of a thread's range go through the stack, so nothing outside is touched.
__attribute__((noinline)) void encode_tail(const Quantization& q, i64 first, i64 count,
                                           const Encodings encoding, Rounding rounding) {
  const DType dtype = DType(q.dtype);
  char values[4 * kCodes] = {};
  u8 codes[kCodes];
  __builtin_memcpy(values, q.values + first * size_of(dtype), count * size_of(dtype));
  if (q.bits == 8) encode_stride<8>(values, dtype, codes, first, encoding, rounding);
  else encode_stride<4>(values, dtype, codes, first, encoding, rounding);
  if (q.bits == 4 && count % 2) codes[count / 2] &= 15;
  __builtin_memcpy(q.codes + code_bytes(first, int(q.bits)), codes, code_bytes(count, int(q.bits)));
}

// A stride may run past its group, up to `limit`: the groups that follow write over it.
template <DType kType, int kBits, bool kStochastic>
void encode_batch(const Quantization& q, i64 begin, i64 end, i64 limit, const Encodings& all) {
  const char* const values = q.values;
  u8* const codes = q.codes;
  const i64 group_size = q.group_size, ahead = lesser(end - begin, kBatchElements);
  const Rounding rounding{kStochastic, float(top_code(kBits, !q.offsets)), kStochastic ? key_of(q.seed) : 0};
  for (int lane = 0; begin < end; begin += group_size, ++lane) {
    const Encodings encoding{all.shrink[lane] - Floats{}, all.origin[lane] - Floats{},
                             all.per_step[lane] - Floats{}, all.mask[lane] + Words{}};
    const i64 stop = lesser(begin + group_size, end), whole = lesser(stop, limit - kCodes + 1);
    i64 i = begin;
    for (; i < whole; i += kCodes) {
      // The next batch arrives while this one is encoded.
      for (int k = 0; k < kCodes; k += 64 / size_of(kType)) prefetch(values, i + k + ahead, kType);
      encode_stride<kBits>(values + i * size_of(kType), kType, codes + (kBits == 8 ? i : i >> 1), i,
                           encoding, rounding);
    }
    if (i < stop) encode_tail(q, i, stop - i, encoding, rounding);
  }
}

template <DType kType>
auto batch_encoder(const Quantization& q) {
  if (q.seed) return q.bits == 8 ? encode_batch<kType, 8, true> : encode_batch<kType, 4, true>;
  return q.bits == 8 ? encode_batch<kType, 8, false> : encode_batch<kType, 4, false>;
}

}  // namespace

OPDOCK_EXPORT void opdock_quantize(const Threads* threads, const Quantization* arguments) {
  const Quantization q = *arguments;
  const DType dtype = DType(q.dtype);
  const auto measure_batch = dtype == DType::f32 ? (q.offsets ? measure<i32, false> : measure<i32, true>)
                                                 : (q.offsets ? measure<short, false> : measure<short, true>);
  const auto encode_batch = dtype == DType::f32    ? batch_encoder<DType::f32>(q)
                            : dtype == DType::bf16 ? batch_encoder<DType::bf16>(q)
                                                   : batch_encoder<DType::f16>(q);
  const i64 batch = lesser(kLanes, (kBatchElements - 1) / q.group_size + 1);
  const i64 grain = (kGrainElements - 1) / q.group_size + 1;
  prefer_huge_pages(q.codes, code_bytes(q.count, int(q.bits)));
  parallel_for(*threads, group_count(q), grain, [&](i64 group, i64 last) {
    const i64 limit = lesser(last * q.group_size, q.count);
    for (; group < last; group += batch) {
      const i64 begin = group * q.group_size, end = lesser(begin + batch * q.group_size, limit);
      encode_batch(q, begin, end, limit, measure_batch(q, group, begin, end));
    }
  });
}
