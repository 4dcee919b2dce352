// A few tokens through every layer of a decoder, in one parallel region. A layer is five loops.
#include "common/decode.h"

#include "decode/phases.h"
#include "quantized_product.h"

OPDOCK_REVISION(1)

using namespace opdock;
using namespace opdock::decoder;
using packed::sum_of_each;

namespace {

constexpr int kKeys = 64;  // softmax takes this many at a time

const char* bytes_of(const float* x) { return reinterpret_cast<const char*>(x); }

float sum_of_squares(const float* x, i64 count) {
  Floats sum{};
  for (i64 i = 0; i < count; i += kLanes) sum = multiply_add(get(x + i), get(x + i), sum);
  return across_lanes(sum, Add{});
}

// As `multiply_packed`, for whole vectors of rows.
template <DType kType>
void multiply_dense(const Projection& w, i64 begin, i64 end, const float* x, i64 inputs, float* out, i64 stride) {
  const i64 columns = w.columns;
  for (i64 first = begin; first < end; first += kLanes) {
    for (i64 m = 0; m < inputs; ++m) {
      Floats totals[kLanes];
      OPDOCK_NO_UNROLL for (int r = 0; r < kLanes; r += 4) {
        const char* const rows = w.data + (first + r) * columns * size_of(kType);
        Floats sums[4] = {};
        for (i64 i = 0; i < columns; i += kLanes) {
          const Floats input = get(x + m * columns + i);
          OPDOCK_UNROLL for (int k = 0; k < 4; ++k) {
            __builtin_prefetch(rows + ((k + 4) * columns + i) * size_of(kType), 0, 2);
            sums[k] = multiply_add(load(rows, k * columns + i, kType), input, sums[k]);
          }
        }
        OPDOCK_UNROLL for (int k = 0; k < 4; ++k) totals[r + k] = sums[k];
      }
      put(out + m * stride + first - begin, sum_of_each(totals));
    }
  }
}

// One query, already scaled, over the first `count` positions.
template <DType kType>
void attend(const float* query, const char* keys, const char* values, const bool* mask, i64 count, i64 size,
            float* out) {
  float best = kLeastScore, total = 0;
  for (i64 c = 0; c < size; c += kLanes) put(out + c, Floats{});
  for (i64 first = 0; first < count; first += kKeys) {
    const int taken = count - first < kKeys ? int(count - first) : kKeys;
    Pack packs[kKeys / kPack];
    float scores[kKeys];
    for (int j = 0; j < taken; j += kLanes) {
      Floats dots[kLanes];
      OPDOCK_NO_UNROLL for (int k = 0; k < kLanes; ++k) {
        const i64 key = (first + (j + k < taken ? j + k : 0)) * size;
        Floats dot{};
        for (i64 c = 0; c < size; c += kLanes) {
          __builtin_prefetch(values + (key + c) * size_of(kType));
          dot = multiply_add(load(keys, key + c, kType), get(query + c), dot);
        }
        dots[k] = dot;
      }
      put(scores + j, sum_of_each(dots));
    }
    for (int j = taken; j < kKeys; ++j) scores[j] = -INFINITY;
    for (int j = 0; mask && j < taken; ++j)
      if (!mask[first + j]) scores[j] = -INFINITY;

    __builtin_memcpy(packs, scores, sizeof packs);
    Pack largest = filled(best), sum = filled(0);
    for (const Pack& each : packs) largest = max(largest, each);
    const float before = best;
    best = across_lanes(fold(largest, Larger{}), Larger{});
    for (Pack& each : packs) sum += each = fast_exp(each - best);
    __builtin_memcpy(scores, packs, sizeof packs);
    const float shrink = fast_exp(filled(before - best)).vectors[0][0];
    total = total * shrink + across_lanes(fold(sum, Add{}), Add{});

    for (i64 c = 0; c < size; c += kLanes) {
      Floats sums[4] = {get(out + c) * shrink};
      const auto add = [&](Floats& to, int j) {
        to = multiply_add(load(values, (first + j) * size + c, kType), splat(scores[j]), to);
      };
      int j = 0;
      for (; j + 4 <= taken; j += 4) {
        __builtin_prefetch(keys + ((first + kKeys) * size + (c * kKeys + j * kLanes)) * size_of(kType), 0, 2);
        OPDOCK_UNROLL for (int k = 0; k < 4; ++k) add(sums[k], j + k);
      }
      for (; j < taken; ++j) add(sums[0], j);
      put(out + c, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }
  for (i64 c = 0; c < size; c += kLanes) put(out + c, get(out + c) * (total == 0 ? 0 : 1 / total));
}

class Decoding {
 public:
  Decoding(const Step& step, Phases& phases) : s(step), memory(step), phases(phases), dtype(step.dtype()) {}

  void run() {
    phases.alone([&] {
      for (i64 i = 0; i < rows * s.width; i += kLanes) put(memory.residual + i, load(s.x, i, dtype));
      apply_norm_weight(0, s.width, s.norm_before(0), reads_pairs(0));
    });
    for (i64 index = 0; index < s.layer_count; ++index) {
      const Layer& layer = s.layers[index];
      make_heads(layer, index);
      attention(layer, index);
      add_to_residual(layer.output, memory.attended, layer.mlp_norm, layer.gate.bits == 4 || layer.up.bits == 4);
      gated(layer);
      add_to_residual(layer.down, memory.gate, s.norm_before(index + 1), reads_pairs(index + 1));
    }
    phases.alone([&] {
      for (i64 m = 0; m < rows; ++m) {
        const float factor = inverse_root(m);
        for (i64 i = m * s.width; i < (m + 1) * s.width; i += kLanes)
          store(s.out, i, dtype, get(memory.weighted + i) * factor);
      }
    });
  }

 private:
  const Step& s;
  const Scratch memory;
  Phases& phases;
  const DType dtype;
  const i64 rows = s.rows(), size = s.head_size;

  // Whether any of a layer's first projections has 4 bits, and so wants its input in another order.
  bool reads_pairs(i64 index) const {
    const Layer* const layer = s.layers + index;
    return index < s.layer_count && (layer->query.bits == 4 || layer->key.bits == 4 || layer->value.bits == 4);
  }

  float inverse_root(i64 row) const {
    return s.inverse_root(sum_of_squares(memory.residual + row * s.width, s.width), s.width);
  }

  Bytes rows_of(const Projection& w, i64 begin, i64 end) const {
    const i64 each = w.bits ? w.columns * w.bits / 8 : w.columns * size_of(dtype);
    return {w.data + begin * each, (end - begin) * each};
  }

  i64 work_of(const Projection& w) const { return rows_of(w, 0, w.rows).count; }

  // `out` is where output `begin` of row 0 goes. With no `x`, the input is the normalized residual.
  __attribute__((noinline)) void project(const Projection& w, i64 begin, i64 end, const float* x, float* out,
                                         i64 stride) const {
    const float* const input = x ? x : w.bits == 4 ? memory.arranged : memory.weighted;
    if (w.bits) {
      prefetch_rows(w.packed(), begin);
      multiply_packed(w.packed(), begin, end, input, rows, out, stride);
    } else {
      const auto multiply = dtype == DType::f32    ? multiply_dense<DType::f32>
                            : dtype == DType::bf16 ? multiply_dense<DType::bf16>
                                                   : multiply_dense<DType::f16>;
      multiply(w, begin, end, input, rows, out, stride);
    }
    for (i64 m = 0; m < rows && (w.bias || !x); ++m) {
      const float factor = x ? 1 : inverse_root(m);
      for (i64 i = begin; i < end; i += kLanes) {
        float* const at = out + m * stride + i - begin;
        put(at, get(at) * factor + (w.bias ? load(w.bias, i, dtype) : Floats{}));
      }
    }
  }

  // These columns of the residual, times a norm's weight.
  __attribute__((noinline)) void apply_norm_weight(i64 begin, i64 end, const char* norm, bool arranges) const {
    for (i64 row = 0; row < rows * s.width; row += s.width) {
      for (i64 i = begin; i < end; i += kLanes)
        put(memory.weighted + row + i, get(memory.residual + row + i) * (load(norm, i, dtype) + float(s.norm_offset)));
      if (arranges) pair_up(memory.weighted + row + begin, end - begin, memory.arranged + row + begin);
    }
  }

  __attribute__((noinline)) static void pair_up(const float* x, i64 count, float* to) {
    arrange(bytes_of(x), DType::f32, count, 4, to);
  }

  // The projections of queries, keys and values, with their norms, the rotation and the cache's update.
  void make_heads(const Layer& layer, i64 index) {
    const Projection* const matrices[] = {&layer.query, &layer.key, &layer.value};
    const i64 firsts[] = {0, s.heads, s.heads + s.key_heads, s.all_heads()}, stride = s.all_heads() * size;
    const auto part = [&](int k, i64 head) { return (head < firsts[k] ? 0 : head < firsts[k + 1] ? head - firsts[k] : firsts[k + 1] - firsts[k]) * size; };
    const auto first_read = [&](i64 begin, i64 end) {
      const int k = (begin >= firsts[1]) + (begin >= firsts[2]);
      return rows_of(*matrices[k], part(k, begin), part(k, end));
    };
    phases.loop(s.all_heads(), 1, work_of(layer.query) + 2 * work_of(layer.key), first_read, [&](i64 begin, i64 end) {
      for (int k = 0; k < 3; ++k) {
        const i64 from = part(k, begin), to = part(k, end);
        if (from < to) project(*matrices[k], from, to, nullptr, memory.projected + firsts[k] * size + from, stride);
      }
      for (i64 m = 0; m < rows; ++m) {
        for (i64 head = begin; head < end; ++head) {
          float* const x = memory.projected + m * stride + head * size;
          const bool is_query = head < s.heads;
          if (head < firsts[2]) rotate(x, m, is_query ? layer.query_norm : layer.key_norm, is_query ? float(s.scale) : 1);
          if (is_query) continue;
          char* const cached = s.cached(index, m, head - s.heads);
          for (i64 c = 0; c < size; c += kLanes) store(cached, s.position(m) * size + c, dtype, get(x + c));
        }
      }
    });
  }

  void rotate(float* x, i64 row, const char* norm, float scale) const {
    if (norm) {
      const float factor = s.inverse_root(sum_of_squares(x, size), size);
      for (i64 c = 0; c < size; c += kLanes)
        put(x + c, get(x + c) * factor * (load(norm, c, dtype) + float(s.norm_offset)));
    }
    float partners[kLargestHead];
    for (i64 c = 0, half = size / 2; c < half; ++c) partners[c] = -x[half + c], partners[half + c] = x[c];
    for (i64 c = 0, angle = s.first_angle(row); c < size; c += kLanes, angle += kLanes)
      put(x + c, (get(x + c) * load(s.cos, angle, dtype) + get(partners + c) * load(s.sin, angle, dtype)) * scale);
  }

  // Neighbouring tasks share their keys: they are the tokens of one head, and the heads of one group.
  void attention(const Layer& layer, i64 index) {
    const i64 head_bytes = (s.start + s.tokens) * size * size_of(dtype), group = s.heads / s.key_heads;
    const auto row_of = [&](i64 task) { return task / (s.heads * s.tokens) * s.tokens + task % s.tokens; };
    const auto head_of = [&](i64 task) { return task / s.tokens % s.heads; };
    const auto first_read = [&](i64 task, i64) {
      return Bytes{s.cached(index, row_of(task), head_of(task) / group), head_bytes};
    };
    const auto run = dtype == DType::f32 ? attend<DType::f32> : dtype == DType::bf16 ? attend<DType::bf16> : attend<DType::f16>;
    phases.loop(rows * s.heads, 1, 2 * rows * s.heads * head_bytes, first_read, [&](i64 task, i64 end) {
      for (; task < end; ++task) {
        const i64 row = row_of(task), head = head_of(task);
        run(memory.projected + (row * s.all_heads() + head) * size, s.cached(index, row, head / group),
            s.cached(index, row, s.key_heads + head / group), s.mask_of(row), s.position(row) + 1, size,
            memory.attended + (row * s.heads + head) * size);
      }
    });
    if (layer.output.bits == 4) phases.alone([&] { pair_up(memory.attended, rows * s.heads * size, memory.attended); });
  }

  void add_to_residual(const Projection& w, const float* x, const char* next_norm, bool arranges) {
    const auto first_read = [&](i64 begin, i64 end) { return rows_of(w, begin, end); };
    phases.loop(s.width, kBlockCodes, work_of(w), first_read, [&](i64 begin, i64 end) {
      project(w, begin, end, x, memory.sums + begin, s.width);
      for (i64 row = 0; row < rows * s.width; row += s.width)
        for (i64 i = row + begin; i < row + end; i += kLanes)
          put(memory.residual + i, get(memory.residual + i) + get(memory.sums + i));
      apply_norm_weight(begin, end, next_norm, arranges);
    });
  }

  void gated(const Layer& layer) {
    const auto first_read = [&](i64 begin, i64 end) { return rows_of(layer.gate, begin, end); };
    phases.loop(s.inner, kBlockCodes, 2 * work_of(layer.gate), first_read, [&](i64 begin, i64 end) {
      project(layer.gate, begin, end, nullptr, memory.gate + begin, s.inner);
      project(layer.up, begin, end, nullptr, memory.up + begin, s.inner);
      for (i64 row = 0; row < rows * s.inner; row += s.inner) {
        float *const gate = memory.gate + row, *const up = memory.up + row;
        for (i64 i = begin; i < end; i += kPack) {
          Pack pack = filled(0);
          OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k)
            if (i + k * kLanes < end) pack.vectors[k] = get(gate + i + k * kLanes);
          pack = s.activate(pack);
          OPDOCK_UNROLL for (int k = 0; k < kVectors; ++k)
            if (const i64 at = i + k * kLanes; at < end) put(gate + at, pack.vectors[k] * get(up + at));
        }
        if (layer.down.bits == 4) pair_up(gate + begin, end - begin, gate + begin);
      }
    });
  }
};

}  // namespace

OPDOCK_EXPORT void opdock_decode(const Threads* threads, const Launch<Step>* launch) {
  Phases::run(*threads, [launch](Phases& phases) { Decoding(launch->arguments, phases).run(); });
}
