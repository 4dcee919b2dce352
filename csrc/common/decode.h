// What the CPU's and the GPU's `decode` share: the arguments, the table of weights and the scratch.
//
// An RMS norm is split in two. Whoever adds to the residual also multiplies it by the next norm's
// weight, and whoever projects that divides its results by the root. So a norm needs no pass of its own.
#pragma once

#include <opdock/half.h>
#include <opdock/kernel.h>
#include <opdock/rows/functions.h>

#include "packed_matrix.h"

namespace opdock::decoder {

// One matrix of `Decoder.table()`. With 0 bits it is dense, in the step's dtype.
struct Projection {
  const char *data, *scales, *offsets, *bias;
  i64 rows, columns, bits, group_size;

  OPDOCK_INLINE PackedMatrix packed() const {
    return {reinterpret_cast<const u8*>(data), scales, offsets, rows, columns, bits, group_size};
  }
};

struct Layer {
  Projection query, key, value, output, gate, up, down;
  const char *attention_norm, *mlp_norm, *query_norm, *key_norm;
};

// The width, the head's size and the inner width are multiples of 16.
struct Step {
  const char* x;
  char* out;
  const Layer* layers;
  const char* norm;
  char* cache;
  const char *cos, *sin;
  const bool* key_mask;  // may be null
  float* scratch;
  i64 dtype_number, layer_count, batch, tokens, width, heads, key_heads, head_size, inner;
  i64 capacity, start, angle_batch, activation;
  double eps, scale, norm_offset;
  i64 layer, stage;  // on a GPU, which has a launch for each

  OPDOCK_INLINE DType dtype() const { return DType(dtype_number); }
  OPDOCK_INLINE i64 rows() const { return batch * tokens; }
  OPDOCK_INLINE i64 all_heads() const { return heads + 2 * key_heads; }

  // Position 0 of a row's keys. Heads from `key_heads` on are those of its values.
  OPDOCK_INLINE char* cached(i64 index, i64 row, i64 head) const {
    const i64 run = ((2 * index + head / key_heads) * batch + row / tokens) * key_heads + head % key_heads;
    return cache + run * capacity * head_size * size_of(dtype());
  }
  OPDOCK_INLINE i64 position(i64 row) const { return start + row % tokens; }
  OPDOCK_INLINE i64 first_angle(i64 row) const { return (angle_batch == 1 ? row % tokens : row) * head_size; }
  OPDOCK_INLINE const bool* mask_of(i64 row) const { return key_mask ? key_mask + row / tokens * capacity : nullptr; }
  OPDOCK_INLINE const char* norm_before(i64 index) const {
    return index < layer_count ? layers[index].attention_norm : norm;
  }
  OPDOCK_INLINE float inverse_root(float squares, i64 count) const {
    return 1 / square_root(squares / float(count) + float(eps));
  }

  OPDOCK_INLINE Pack activate(const Pack& gate) const {
    return activation == 0 ? silu(gate).value : activation == 1 ? gelu(gate).value : tanh_gelu(gate).value;
  }
};

// Each is a matrix with a row for each token. A GPU needs neither `arranged`, `sums` nor `up`.
struct Scratch {
  float *residual, *weighted, *arranged, *sums, *projected, *attended, *gate, *up;

  OPDOCK_INLINE explicit Scratch(const Step& s) {
    const i64 rows = s.rows();
    residual = s.scratch;
    weighted = residual + rows * s.width;
    arranged = weighted + rows * s.width;
    sums = arranged + rows * s.width;
    projected = sums + rows * s.width;
    attended = projected + rows * s.all_heads() * s.head_size;
    gate = attended + rows * s.heads * s.head_size;
    up = gate + rows * s.inner;
  }
};

constexpr int kLargestHead = 256;
// Softmax starts from this, so that a query that sees no key gets weights of 0, and no NaN.
constexpr float kLeastScore = -3e38f;

}  // namespace opdock::decoder
