// Adam and AdamW on 8-bit moments. A block is stepped, and then coded from the first-level cache.
#include "codes.h"
#include "common/coded_moments.h"
#include "optimizer.h"

OPDOCK_REVISION(1)

namespace opdock {
namespace {

typedef i32 Ints __attribute__((vector_size(4 * kLanes)));
constexpr int kVectors = kBlock / kLanes;
constexpr int kAhead = 2;  // blocks

// One block of a parameter, with its gradient and codes.
struct Block {
  char *param, *grad;
  u8 *means, *roots;
  u32 first;  // its first element's number in the tensor
};

struct Settings {
  Adam adam;
  RowKind kind;
  float grad_factor;
  bool stochastic;
  u32 key, first_noise;
};

// A block's new moments, between its passes.
struct Moments {
  Floats mean[kVectors];  // later, in units of its root
  Words second[kVectors];  // the bits of the second moment; later, of its root
};

template <int kApart = kLanes / 2, class V, class Join>
OPDOCK_INLINE auto join_lanes(V x, Join join) {
  V swapped;
  OPDOCK_UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ kApart];
  x = join(x, swapped);
  if constexpr (kApart > 1) return join_lanes<kApart / 2>(x, join);
  else return x[0];
}

OPDOCK_INLINE u32 greatest_lane(Words x) {
  return join_lanes(x, [](Words a, Words b) { return at_least(a, b); });
}

template <class Scale>
OPDOCK_INLINE Scale scale_of(const u8* codes) {
  Scale scale;
  __builtin_memcpy(&scale, codes + kBlock, sizeof scale);
  return scale;
}

OPDOCK_INLINE void update_moments(const Settings& settings, const Block block, DType param, DType grad,
                                  Moments& moments) {
  const Adam adam = settings.adam;
  const float grad_factor = settings.grad_factor;
  const auto means = scale_of<MeanScale>(block.means);
  const auto roots = scale_of<RootScale>(block.roots);
  OPDOCK_NO_UNROLL for (i64 v = 0; v < kVectors; v += 2) {
    Words mean_codes[2], root_codes[2];
    load_codes<8>(block.means + v * kLanes, mean_codes);
    load_codes<8>(block.roots + v * kLanes, root_codes);
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k) {
      const i64 i = (v + k) * kLanes;
      Floats mean, square;
      decode<Ints>(mean_codes[k], root_codes[k], means, roots, mean, square);
      adam.update_moments(load(block.param, i, param), load(block.grad, i, grad) * grad_factor, mean, square);
      moments.mean[v + k] = mean, moments.second[v + k] = Words(square);
    }
  }
}

struct Extremes {
  Words lowest = ~Words{}, greatest{};

  OPDOCK_INLINE void include(Words root_bits) {
    lowest = at_most(lowest, level_of(root_bits)), greatest = at_least(greatest, root_bits);
  }
};

// This pass waits for its roots and quotients, so it also fetches a later block.
OPDOCK_INLINE Extremes update_param(const Settings& settings, const Block block, DType param, DType grad,
                                    bool stochastic, Moments& moments) {
  const Adam adam = settings.adam;
  Extremes extremes;
  OPDOCK_NO_UNROLL for (i64 i = 0; i < kBlock; i += kLanes) {
    __builtin_prefetch(block.param + (i + kAhead * kBlock) * size_of(param));
    __builtin_prefetch(block.grad + (i + kAhead * kBlock) * size_of(grad));
    __builtin_prefetch(block.means + i + kAhead * kBlockBytes);
    __builtin_prefetch(block.roots + i + kAhead * kBlockBytes);
    const Floats root = square_root(Floats(moments.second[i / kLanes]));
    extremes.include(moments.second[i / kLanes] = Words(root));
    Floats p = adam.stepped(load(block.param, i, param), moments.mean[i / kLanes], root);
    if (stochastic)
      p = round_stochastically(p, Words(noise(settings.key, lane_indices() + u32(block.first + i)) >> 16), param);
    store(block.param, i, param, p);
  }
  return extremes;
}

OPDOCK_INLINE void encode(const Settings& settings, const Block block, Extremes extremes, Moments& moments) {
  if (greatest_lane(extremes.greatest) >= kInvalidRoot) {
    extremes = {};
    OPDOCK_NO_UNROLL for (int v = 0; v < kVectors; ++v) {
      reset_if_invalid(moments.mean[v], moments.second[v]);
      extremes.include(moments.second[v]);
    }
  }
  const u32 first_noise = settings.first_noise + block.first * kNoiseStride;
  const RootEncoder roots(join_lanes(extremes.lowest, [](Words a, Words b) { return at_most(a, b); }),
                          greatest_lane(extremes.greatest), first_noise);
  const Words noises = lane_indices() * kNoiseStride + first_noise;
  Words codes[2], greatest{}, noise = noises;
  OPDOCK_NO_UNROLL for (i64 v = 0; v < kVectors; v += 2) {
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k, noise += kLanes * kNoiseStride) {
      codes[k] = roots.code<Floats, Ints>(moments.second[v + k], noise);
      const Floats ratio = moments.mean[v + k] /= unit_of<Floats>(codes[k], roots.scale);
      greatest = at_least(greatest, Words(Words(ratio) & 0x7fffffffu));
    }
    store_codes<8>(block.roots + v * kLanes, codes);
  }
  const MeanEncoder means(greatest_lane(greatest));
  noise = noises;
  OPDOCK_NO_UNROLL for (i64 v = 0; v < kVectors; v += 2) {
    OPDOCK_UNROLL for (int k = 0; k < 2; ++k, noise += kLanes * kNoiseStride)
      codes[k] = means.code<Ints>(moments.mean[v + k], noise);
    store_codes<8>(block.means + v * kLanes, codes);
  }
  __builtin_memcpy(block.roots + kBlock, &roots.scale, sizeof roots.scale);
  __builtin_memcpy(block.means + kBlock, &means.scale, sizeof means.scale);
}

__attribute__((noinline)) void update_block(const Settings& settings, const Block& block) {
  const DType param = settings.kind.param, grad = settings.kind.grad;
  Moments moments;
  Extremes extremes;
  if (param == DType::f32 && grad == DType::f32) {
    update_moments(settings, block, DType::f32, DType::f32, moments);
    extremes = update_param(settings, block, DType::f32, DType::f32, false, moments);
  } else {
    update_moments(settings, block, param, grad, moments);
    extremes = update_param(settings, block, param, grad, settings.stochastic, moments);
  }
  encode(settings, block, extremes, moments);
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
    const CodedAdam adam(*options, number);
    const Settings settings{adam, kind, step->grad_factor, step->stochastic != 0,
                            noise_key(kind.place, number), adam.noise_for(kind.place, 0)};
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
