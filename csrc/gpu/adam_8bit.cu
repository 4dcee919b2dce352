// Adam and AdamW on 8-bit moments. A team of 32 threads keeps one block of them in its registers.
#include "common/coded_moments.h"
#include "optimizer.h"

OPDOCK_REVISION(1)

namespace opdock {

constexpr int kEach = 8, kTeam = kBlock / kEach;  // a thread's elements; a block's threads

// A thread's part of a chunk: all of it aligned, or else the `count` elements that exist.
struct Share {
  int index, count;
  bool is_wide;

  OPDOCK_INLINE void read(const char* data, DType dtype, float (&x)[kEach]) const {
    if (is_wide) return load(data, index, dtype, x);
    OPDOCK_UNROLL for (int k = 0; k < kEach; ++k) x[k] = k < count ? load_float(data, index + k, dtype) : 0.0f;
  }

  OPDOCK_INLINE void write(char* data, DType dtype, const float (&x)[kEach]) const {
    if (is_wide) return store(data, index, dtype, x);
    OPDOCK_UNROLL for (int k = 0; k < kEach; ++k)
      if (k < count) store_float(data, index + k, dtype, x[k]);
  }
};

// Callers pass constants for the dtypes and `stochastic` where they can, to fold branches.
OPDOCK_INLINE void update_chunk(const Prepared<CodedAdam>& prepared, const TableRow<kOptimizerAddresses>& row,
                                DType param, DType grad, bool stochastic, i64 first, Span span) {
  const CodedAdam& adam = prepared.maths;
  const int lane = thread_index() % kTeam;
  char* const params = row.data[0] + per_thread(first) * size_of(param);
  const char* const grads = row.data[1] + per_thread(first) * size_of(grad);
  // Every thread goes round as often as the others, since a whole warp must join in a shuffle.
  OPDOCK_NO_UNROLL for (int start = 0; start < span.all; start += kThreads * kEach) {
    const int i = start + thread_index() * kEach;
    const Share share{i, span.all - i, i < span.wide};
    const bool has_block = i - lane * kEach < span.all;
    const i64 offset = (first + i) / kBlock * kBlockBytes;
    u64* const mean_words = reinterpret_cast<u64*>(row.data[2] + offset);
    u64* const root_words = reinterpret_cast<u64*>(row.data[3] + offset);
    u64 mean_codes = 0, root_codes = 0, mean_scale = 0, root_scale = 0;
    if (has_block) {
      mean_codes = mean_words[lane], mean_scale = mean_words[kTeam];
      root_codes = root_words[lane], root_scale = root_words[kTeam];
    }
    float p[kEach], g[kEach], mean[kEach];
    share.read(params, param, p);
    share.read(grads, grad, g);

    const u32 element = u32(first) + i;
    u32 root_bits[kEach], lowest = ~0u, highest = 0, greatest = 0;
    OPDOCK_UNROLL for (int k = 0; k < kEach; ++k) {
      float square;
      decode<i32>(u32(mean_codes >> 8 * k) & 0xffu, u32(root_codes >> 8 * k) & 0xffu,
                  bit_cast<MeanScale>(mean_scale), bit_cast<RootScale>(root_scale), mean[k], square);
      adam.update_moments(p[k], g[k] * prepared.grad_factor, mean[k], square);
      const float root = square_root(square);
      p[k] = adam.stepped(p[k], mean[k], root);
      reset_if_invalid(mean[k], root_bits[k] = bit_cast<u32>(root));
      lowest = at_most(lowest, level_of(root_bits[k])), highest = at_least(highest, root_bits[k]);
      if (stochastic) p[k] = round_stochastically(p[k], noise(prepared.key, element + k) >> 16, param);
    }
    share.write(params, param, p);

    const auto greater = [](u32 a, u32 b) { return at_least(a, b); };
    lowest = team_reduce(lowest, kTeam, [](u32 a, u32 b) { return at_most(a, b); });
    highest = team_reduce(highest, kTeam, greater);
    const u32 first_noise = adam.noise_for(row.kind.place, element);
    const RootEncoder roots(lowest, highest, first_noise - lane * kEach * kNoiseStride);
    mean_codes = root_codes = 0;
    OPDOCK_UNROLL for (int k = 0; k < kEach; ++k) {
      const u32 code = roots.code<float, i32>(root_bits[k], first_noise + k * kNoiseStride);
      root_codes |= u64(code) << 8 * k;
      mean[k] /= unit_of<float>(code, roots.scale);
      greatest = at_least(greatest, bit_cast<u32>(mean[k]) & 0x7fffffffu);
    }
    const MeanEncoder means(team_reduce(greatest, kTeam, greater));
    OPDOCK_UNROLL for (int k = 0; k < kEach; ++k)
      mean_codes |= u64(means.code<i32>(mean[k], first_noise + k * kNoiseStride)) << 8 * k;
    if (has_block) {
      mean_words[lane] = mean_codes, root_words[lane] = root_codes;
      if (lane == 0) mean_words[kTeam] = bit_cast<u64>(means.scale), root_words[kTeam] = bit_cast<u64>(roots.scale);
    }
  }
}

OPDOCK_INLINE void update_coded(const UpdateArguments<CodedAdam>& a) {
  static_assert(sizeof a <= kArgumentBytes && kChunk % kBlock == 0, "see opdock.ops._multi_tensor");
  for (i64 chunk = block_index(); chunk < a.table.chunks(); chunk += block_count<kThreads>()) {
    const int r = a.table.row_of(chunk);
    const Prepared<CodedAdam> prepared = a.prepared[per_thread(r)];
    if (prepared.skip) continue;
    const auto row = a.table.row[r];
    const i64 first = a.table.first_element(r, chunk);
    const Span span = span_of(row, first);
    if (row.kind.param == DType::f32 && row.kind.grad == DType::f32)
      update_chunk(prepared, row, DType::f32, DType::f32, false, first, span);
    else
      update_chunk(prepared, row, row.kind.param, row.kind.grad, a.stochastic, first, span);
  }
}

}  // namespace opdock

OPDOCK_TABLE_KERNEL(opdock_adam_8bit_prepare, opdock::PrepareArguments<opdock::CodedAdam>, prepare)
OPDOCK_TABLE_KERNEL(opdock_adam_8bit, opdock::UpdateArguments<opdock::CodedAdam>, update_coded)
OPDOCK_TABLE_KERNEL(opdock_adam_8bit_convert, opdock::ConvertArguments, convert)
