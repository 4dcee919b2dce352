// Multiplies a few vectors by one row of a packed matrix. A team of threads reads the row once,
// 16 bytes a thread at a time. The inputs, which every team reads, come from the cache.
#pragma once

#include <opdock/device.h>
#include <opdock/memory.h>

#include "common/packed_matrix.h"
#include "common/quantize.h"

namespace opdock {

constexpr int kTeam = 32, kTeams = kThreads / kTeam, kInputs = 4;

OPDOCK_INLINE float team_sum(float x) {
  for (int mask = 1; mask < kTeam; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// The codes and x are aligned to 16 bytes, and the inputs lie end to end. Every thread of a warp
// must make the call, a spare team's with no inputs. Each gets its team's sums.
template <DType kType>
OPDOCK_INLINE void multiply_packed(const PackedMatrix& w, i64 row, const char* x, int inputs, float (&sums)[kInputs]) {
  const bool is_pair = w.bits == 4;
  const u32 bits = per_thread(u32(w.bits)), sign = w.offsets ? 0 : 1u << (bits - 1);
  const int each = 16 << is_pair, step = kTeam * each;
  // A thread's group follows from its last one, with no division in the loop.
  const i64 first = thread_index() % kTeam * each, start = row * w.columns;
  const i64 groups_in_step = step / w.group_size, rest_of_step = step % w.group_size;
  i64 group = (start + first) / w.group_size, place = start + first - group * w.group_size;
  OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) sums[m] = 0;
  OPDOCK_NO_UNROLL for (i64 column = first; inputs && column < w.columns; column += step) {
    Quad codes = load_quad(reinterpret_cast<const char*>(w.codes) + ((start + column) >> is_pair));
    const float offset = w.offsets ? reinterpret_cast<const float*>(w.offsets)[group] : 0.0f;
    const Decoding decoding = decoding_of(reinterpret_cast<const float*>(w.scales)[group], offset);
    OPDOCK_NO_UNROLL for (int octet = 0; octet < each; octet += 8) {
      const u32 halves[2] = {codes.x, is_pair ? codes.x >> 16 : codes.y};
      codes = is_pair ? Quad{codes.y, codes.z, codes.w, 0} : Quad{codes.z, codes.w, 0, 0};
      float weights[8], values[8];
      OPDOCK_UNROLL for (int k = 0; k < 8; ++k)
        weights[k] = decode<float>(halves[k / 4] >> (k % 4 * bits) & ((1u << bits) - 1), sign, decoding);
      OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) {
        if (m >= inputs) continue;
        load(x, m * w.columns + column + octet, kType, values);
        OPDOCK_UNROLL for (int k = 0; k < 8; ++k) sums[m] += weights[k] * values[k];
      }
    }
    group += groups_in_step, place += rest_of_step;
    if (place >= w.group_size) place -= w.group_size, ++group;
  }
  OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) sums[m] = team_sum(sums[m]);
}

}  // namespace opdock
