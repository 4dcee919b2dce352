// A few tokens through every layer of a decoder. A layer is four products, a rotation and attention.
#include "common/decode.h"

#include <opdock/reduce.h>

#include "quantized_product.h"

OPDOCK_REVISION(1)

using namespace opdock;
using namespace opdock::decoder;

namespace {

enum Stage { kHeads, kOutput, kGated, kDown };  // as the op's definition numbers them

// As `multiply_packed`.
template <DType kType>
OPDOCK_INLINE void multiply_dense(const Projection& w, i64 row, const float* x, int inputs, float (&sums)[kInputs]) {
  OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) sums[m] = 0;
  OPDOCK_NO_UNROLL for (i64 column = thread_index() % kTeam * 8; column < w.columns; column += kTeam * 8) {
    float weights[8], values[8];
    load(w.data, row * w.columns + column, kType, weights);
    OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) {
      if (m >= inputs) continue;
      load(reinterpret_cast<const char*>(x), m * w.columns + column, DType::f32, values);
      OPDOCK_UNROLL for (int k = 0; k < 8; ++k) sums[m] += weights[k] * values[k];
    }
  }
  OPDOCK_UNROLL for (int m = 0; m < kInputs; ++m) sums[m] = team_sum(sums[m]);
}

// Member m of the team gets the product with input m.
OPDOCK_INLINE float multiply(const Projection& w, DType dtype, i64 row, const float* x, int inputs) {
  float sums[kInputs];
  if (w.bits) multiply_packed<DType::f32>(w.packed(), row, reinterpret_cast<const char*>(x), inputs, sums);
  else if (dtype == DType::f32) multiply_dense<DType::f32>(w, row, x, inputs, sums);
  else if (dtype == DType::bf16) multiply_dense<DType::bf16>(w, row, x, inputs, sums);
  else multiply_dense<DType::f16>(w, row, x, inputs, sums);
  float sum = sums[0];
  OPDOCK_UNROLL for (int m = 1; m < kInputs; ++m) sum = thread_index() % kTeam == m ? sums[m] : sum;
  return sum;
}

// Every member of the team gets it.
OPDOCK_INLINE float inverse_root(const Step& s, const float* x, i64 count) {
  float squares = 0;
  for (i64 i = thread_index() % kTeam; i < count; i += kTeam) squares += x[i] * x[i];
  return s.inverse_root(team_sum(squares), count);
}

OPDOCK_INLINE float weight_of(const Step& s, const char* norm, i64 column) {
  return load_float(norm, column, s.dtype()) + float(s.norm_offset);
}

// A block takes one query. Each thread scores one key, and then sums one column of some values.
template <DType kType>
OPDOCK_INLINE void attend(const Step& s, float* query, float* scores) {
  const Scratch memory(s);
  const i64 head = block_index() % s.heads, row = block_index() / s.heads, count = s.position(row) + 1;
  const i64 key_head = head / (s.heads / s.key_heads);
  const char *const keys = s.cached(s.layer, row, key_head), *const values = s.cached(s.layer, row, s.key_heads + key_head);
  const bool* const mask = s.mask_of(row);
  const int size = int(s.head_size), thread = thread_index(), column = thread % size, slices = kThreads / size;
  if (thread < size) query[thread] = memory.projected[(row * s.all_heads() + head) * size + thread];
  float best = kLeastScore, total = 0, sum = 0;
  OPDOCK_NO_UNROLL for (i64 first = 0; first < count; first += kThreads) {
    sync_block();
    const i64 key = first + thread;
    float score = -INFINITY;
    if (key < count && (!mask || mask[key])) {
      score = 0;
      OPDOCK_NO_UNROLL for (int c = 0; c < size; c += 8) {
        float part[8];
        load(keys, key * size + c, kType, part);
        OPDOCK_UNROLL for (int k = 0; k < 8; ++k) score += part[k] * query[c + k];
      }
    }
    const float before = best;
    best = block_max(score < best ? best : score);
    const float shrink = expf(before - best);
    total = total * shrink + (scores[thread] = expf(score - best));
    sync_block();
    sum *= shrink;
    const int taken = thread < slices * size ? int(lesser(kThreads, count - first)) : 0;
    for (int j = thread / size; j < taken; j += slices)
      sum += scores[j] * load_float(values, (first + j) * size + column, kType);
  }
  total = block_sum(total);
  scores[thread] = sum;
  sync_block();
  if (thread >= size) return;
  for (int slice = 1; slice < slices; ++slice) sum += scores[slice * size + thread];
  memory.attended[(row * s.heads + head) * size + thread] = total == 0 ? 0 : sum / total;
}

}  // namespace

// A thread for each element of the input.
OPDOCK_KERNEL opdock_decode_begin(const Launch<Step> launch) {
  const Step& s = launch.arguments;
  const Scratch memory(s);
  for (i64 i = i64(block_index()) * kThreads + thread_index(); i < launch.size; i += i64(block_count()) * kThreads) {
    const float x = memory.residual[i] = load_float(s.x, i, s.dtype());
    memory.weighted[i] = x * weight_of(s, s.norm_before(0), i % s.width);
  }
}

// A team for each output. Their number is a multiple of kTeams, so a block stays in one matrix.
OPDOCK_KERNEL_FITTING(kThreads, 2) opdock_decode_project(const Launch<Step> launch) {
  Step s = launch.arguments;
  s.scratch = per_thread(s.scratch), s.width = per_thread(s.width), s.head_size = per_thread(s.head_size);
  s.eps = per_thread(s.eps), s.norm_offset = per_thread(s.norm_offset), s.norm = per_thread(s.norm);
  const Scratch memory(s);
  const Layer& layer = s.layers[s.layer];
  const i64 outputs = per_thread(launch.size / kTeam), queries = s.heads * s.head_size, keys = s.key_heads * s.head_size;
  const bool is_normalized = s.stage == kHeads || s.stage == kGated;
  const float* const x = is_normalized ? memory.weighted : s.stage == kOutput ? memory.attended : memory.gate;
  const int member = thread_index() % kTeam, stride = per_thread(block_count<kThreads>() * kTeams);
  OPDOCK_NO_UNROLL for (i64 first = 0; first < s.rows(); first += kInputs) {
    const int inputs = int(lesser(kInputs, s.rows() - first));
    float factor = 1;
    OPDOCK_NO_UNROLL for (int m = 0; is_normalized && m < inputs; ++m) {
      const float own = inverse_root(s, memory.residual + (first + m) * s.width, s.width);
      factor = member == m ? own : factor;
    }
    OPDOCK_NO_UNROLL for (i64 output = i64(block_index()) * kTeams + thread_index() / kTeam; output < outputs;
                          output += stride) {
      const Projection* w = s.stage == kOutput ? &layer.output : s.stage == kGated ? &layer.gate : &layer.down;
      i64 row = output;
      if (s.stage == kHeads) {
        w = row < queries ? &layer.query : row < queries + keys ? &layer.key : &layer.value;
        row = row < queries ? row : (row - queries) % keys;
      }
      float before = 0, result = 0;
      OPDOCK_NO_UNROLL for (int turn = 0; turn <= (s.stage == kGated); ++turn, w = &layer.up) {
        before = result;
        result = multiply(*w, s.dtype(), row, x + first * w->columns, inputs) * factor;
        if (w->bias) result += load_float(w->bias, row, s.dtype());
      }
      if (member >= inputs) continue;
      const i64 at = (first + member) * outputs + output;
      if (s.stage == kHeads) {
        memory.projected[at] = result;
      } else if (s.stage == kGated) {
        memory.gate[at] = s.activate(filled(before)).vectors[0] * result;
      } else {
        const char* const norm = s.stage == kOutput ? layer.mlp_norm : s.norm_before(s.layer + 1);
        memory.weighted[at] = (memory.residual[at] += result) * weight_of(s, norm, output);
      }
    }
  }
}

// A block for each head of queries, keys or values, and a thread for each of its pairs.
OPDOCK_KERNEL opdock_decode_rotate(const Launch<Step> launch) {
  const Step& s = launch.arguments;
  const Layer& layer = s.layers[s.layer];
  const i64 head = block_index() % s.all_heads(), row = block_index() / s.all_heads();
  const i64 size = s.head_size, low = thread_index(), high = low + size / 2;
  float* const x = Scratch(s).projected + block_index() * size;
  float a = x[low], b = x[high];
  if (head < s.heads + s.key_heads) {
    if (const char* const norm = head < s.heads ? layer.query_norm : layer.key_norm) {
      const float factor = s.inverse_root(block_sum(a * a + b * b), size);
      a *= factor * weight_of(s, norm, low), b *= factor * weight_of(s, norm, high);
    }
    const auto angle = [&](const char* table, i64 c) { return load_float(table, s.first_angle(row) + c, s.dtype()); };
    const float turned = a * angle(s.cos, low) - b * angle(s.sin, low);
    b = b * angle(s.cos, high) + a * angle(s.sin, high), a = turned;
  }
  if (head < s.heads) {
    x[low] = a * float(s.scale), x[high] = b * float(s.scale);
  } else {
    char* const cached = s.cached(s.layer, row, head - s.heads);
    store_float(cached, s.position(row) * size + low, s.dtype(), a);
    store_float(cached, s.position(row) * size + high, s.dtype(), b);
  }
}

OPDOCK_KERNEL_FITTING(kThreads, 2) opdock_decode_attend(const Launch<Step> launch) {
  OPDOCK_SHARED float query[kLargestHead];
  OPDOCK_SHARED float scores[kThreads];
  const Step& s = launch.arguments;
  if (s.dtype() == DType::f32) attend<DType::f32>(s, query, scores);
  else if (s.dtype() == DType::bf16) attend<DType::bf16>(s, query, scores);
  else attend<DType::f16>(s, query, scores);
}

// A block for each row.
OPDOCK_KERNEL opdock_decode_finish(const Launch<Step> launch) {
  const Step& s = launch.arguments;
  const Scratch memory(s);
  const i64 row = block_index() * s.width;
  const float factor = inverse_root(s, memory.residual + row, s.width);
  for (i64 i = row + thread_index(); i < row + s.width; i += thread_count())
    store_float(s.out, i, s.dtype(), memory.weighted[i] * factor);
}
