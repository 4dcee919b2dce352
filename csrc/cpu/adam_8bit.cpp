// Adam and AdamW on 8-bit moments. A block is stepped, and then coded from the first-level cache.
#include "codes.h"
#include "common/coded_moments.h"
#include "optimizer.h"

OPDOCK_REVISION(1)

namespace opdock {
namespace {

typedef i32 Ints __attribute__((vector_size(4 * kLanes)));
constexpr int kVectors = kBlock / kLanes;

// One block of a parameter, with its gradient and codes.
struct Block {
  char *param, *grad;
  u8 *means, *roots;
  u32 first;  // its first element's number in the tensor
};

struct Settings {
  CodedAdam adam;
  RowKind kind;
  float grad_factor;
  bool stochastic;
  u32 key;
};

// A block's new moments, before they are coded.
struct Moments {
  Floats mean[kVectors];
  Ints level[kVectors];
  Words lowest;
  Ints highest;
};

template <int kApart = kLanes / 2, class V, class Join>
OPDOCK_INLINE auto join_lanes(V x, Join join) {
  V swapped;
  OPDOCK_UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ kApart];
  x = join(x, swapped);
  if constexpr (kApart > 1) return join_lanes<kApart / 2>(x, join);
  else return x[0];
}

OPDOCK_INLINE i32 greatest_lane(Ints x) {
  return join_lanes(x, [](Ints a, Ints b) { return at_least(a, b); });
}

template <class Scale>
OPDOCK_INLINE Scale scale_of(const u8* codes) {
  Scale scale;
  __builtin_memcpy(&scale, codes + kBlock, sizeof scale);
  return scale;
}

// Callers pass constants for the dtypes and `stochastic` where they can, to fold branches.
OPDOCK_INLINE void step_block(const Settings& settings, const Block block, DType param, DType grad,
                              bool stochastic, Moments& moments) {
  const Adam adam = settings.adam;
  const float grad_factor = settings.grad_factor;
  const auto means = scale_of<MeanScale>(block.means);
  const auto roots = scale_of<RootScale>(block.roots);
  Words lowest = ~Words{};
  Ints highest{};
  OPDOCK_NO_UNROLL for (int i = 0; i < kBlock; i += kCodes) {
    Words mean_codes[2], root_codes[2];
    load_codes<8>(block.means + i, mean_codes);
    load_codes<8>(block.roots + i, root_codes);
    Floats p[2], g[2];
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
      p[k] = load(block.param, i + k * kLanes, param);
      g[k] = load(block.grad, i + k * kLanes, grad);
      prefetch(block.param, i + k * kLanes + kBlock, param);
      prefetch(block.grad, i + k * kLanes + kBlock, grad);
    }
    __builtin_prefetch(block.means + i + 2 * kBlockBytes);
    __builtin_prefetch(block.roots + i + 2 * kBlockBytes);
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
      Ints level;
      update_from_codes(adam, p[k], g[k] * grad_factor, mean_codes[k], root_codes[k], means, roots,
                        moments.mean[i / kLanes + k], level);
      moments.level[i / kLanes + k] = level;
      lowest = at_most(lowest, Words(level)), highest = at_least(highest, level);
      if (stochastic) {
        const Words random = noise(settings.key, lane_indices() + (block.first + i + k * kLanes));
        p[k] = round_stochastically(p[k], Words(random >> 16), param);
      }
      store(block.param, i + k * kLanes, param, p[k]);
    }
  }
  moments.lowest = lowest, moments.highest = highest;
}

OPDOCK_INLINE void code_block(const Settings& settings, const Block block, Moments& moments) {
  const CodedAdam adam = settings.adam;
  const u32 place = settings.kind.place;
  const RootEncoder roots(join_lanes(moments.lowest, [](Words a, Words b) { return at_most(a, b); }),
                          greatest_lane(moments.highest), adam.noise_for(place, block.first));
  Words random[kVectors], codes[2];
  Ints greatest{};
  OPDOCK_NO_UNROLL for (int v = 0; v < kVectors; v += 2) {
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
      random[v + k] = adam.noise_for(place, Words(lane_indices() + (block.first + (v + k) * kLanes)));
      codes[k] = roots.code<Floats>(moments.level[v + k], random[v + k]);
      const Floats ratio = moments.mean[v + k] /= unit_of<Floats>(codes[k], roots.scale);
      greatest = at_least(greatest, Ints(Ints(ratio) & 0x7fffffff));
    }
    store_codes<8>(block.roots + v * kLanes, codes);
  }
  const MeanEncoder means(greatest_lane(greatest));
  OPDOCK_NO_UNROLL for (int v = 0; v < kVectors; v += 2) {
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) codes[k] = means.code<Ints>(moments.mean[v + k], random[v + k]);
    store_codes<8>(block.means + v * kLanes, codes);
  }
  __builtin_memcpy(block.roots + kBlock, &roots.scale, sizeof roots.scale);
  __builtin_memcpy(block.means + kBlock, &means.scale, sizeof means.scale);
}

__attribute__((noinline)) void update_block(const Settings& settings, const Block& block) {
  const DType param = settings.kind.param, grad = settings.kind.grad;
  Moments moments;
  if (param == DType::f32 && grad == DType::f32)
    step_block(settings, block, DType::f32, DType::f32, false, moments);
  else
    step_block(settings, block, param, grad, settings.stochastic, moments);
  code_block(settings, block, moments);
}

// A tensor's last elements are copied into a whole block, so that nothing outside them is touched.
void update_short_block(const Settings& settings, const Block& block, i64 count) {
  char param[4 * kBlock] = {}, grad[4 * kBlock] = {};
  __builtin_memcpy(param, block.param, count * size_of(settings.kind.param));
  __builtin_memcpy(grad, block.grad, count * size_of(settings.kind.grad));
  update_block(settings, {param, grad, block.means, block.roots, block.first});
  __builtin_memcpy(block.param, param, count * size_of(settings.kind.param));
}

}  // namespace
}  // namespace opdock

OPDOCK_EXPORT void opdock_adam_8bit(const opdock::Threads* threads, const opdock::Table* table,
                                    const opdock::StepOptions* step, const opdock::Adam::Options* options) {
  using namespace opdock;
  for_each_piece(*threads, *table, [&](i64 row, i64 begin, i64 end) {
    const RowKind kind = table->kinds[row];
    const u32 number = next_step(table->step(row));
    const Settings settings{{*options, number}, kind, step->grad_factor, step->stochastic != 0,
                            noise_key(kind.place, number)};
    const i64 count = table->ends[row] - (row ? table->ends[row - 1] : 0);
    // A block belongs to the piece that holds its first element.
    for (i64 index = (begin + kBlock - 1) / kBlock; index * kBlock < end; ++index) {
      const i64 first = index * kBlock;
      const Block block{table->param(row) + first * size_of(kind.param),
                        table->grads[row] + first * size_of(kind.grad),
                        reinterpret_cast<u8*>(table->state(row, 0)) + index * kBlockBytes,
                        reinterpret_cast<u8*>(table->state(row, 1)) + index * kBlockBytes, u32(first)};
      if (count - first >= kBlock) update_block(settings, block);
      else update_short_block(settings, block, count - first);
    }
  });
  for (i64 row = 0; row < table->rows; ++row) table->step(row) = float(next_step(table->step(row)));
}
