// Adam's moments in 8 bits each. opdock.ops._multi_tensor._codes states the format, and does the
// same in torch. F, I and U are float, i32 and u32 on a GPU, and vectors of those on the CPU.
#pragma once

#include "adam.h"

namespace opdock {

constexpr int kBlock = 256;              // elements that share their scales
constexpr int kBlockBytes = kBlock + 8;  // their codes, then a MeanScale or a RootScale
constexpr i32 kRootSteps = 254, kMeanSteps = 127, kMeanZero = 128;
constexpr i32 kLeastRoot = 0x20000000;  // the bits of 2^-63, below which a square is subnormal
constexpr i32 kWidestStep = 792624;     // so a block's roots span at most a factor of 2^24

struct MeanScale {
  float step;
  u32 unused;
};

// On a float's bits, which are nearly its logarithm.
struct RootScale {
  i32 least, step;
};

struct CodedAdam : Adam {
  // Each element's noise moves on by an irrational share of its range at every step. Roundings up
  // and down then even out sooner than independent ones would.
  u32 turn;

  OPDOCK_INLINE CodedAdam(const Options& o, u32 step)
      : Adam(o, step), turn((step * 0x9e3779b9u & 0xffff0000u) | (step * 0x6a09e667u >> 16)) {}

  // The high half rounds the root, and the low half the mean.
  template <class U>
  OPDOCK_INLINE U noise_for(u32 place, U element) const {
    return noise(noise_key(place, 0), element) + turn;
  }
};

template <class To, class From>
OPDOCK_INLINE To converted(From x) {
#if OPDOCK_GPU
  return To(x);
#else
  return __builtin_convertvector(x, To);
#endif
}

// Each gives `b` if `a` is a NaN.
template <class T>
OPDOCK_INLINE T at_least(T a, T b) { return a > b ? a : b; }
template <class T>
OPDOCK_INLINE T at_most(T a, T b) { return a < b ? a : b; }

// What a mean is measured in: its element's root. It is not zero even where the root is.
template <class F, class U>
OPDOCK_INLINE F unit_of(U root_code, RootScale scale) {
  return bit_cast<F>(U(root_code * u32(scale.step) + (u32(scale.least) - u32(scale.step))));
}

// Steps `p` with the moments that the codes hold. Gives the new mean, and the new root's `level`:
// how far its bits lie above kLeastRoot, which is negative for a root that counts as zero.
template <class F, class I, class U>
OPDOCK_INLINE void update_from_codes(const Adam& adam, F& p, F g, U mean_code, U root_code,
                                     MeanScale means, RootScale roots, F& mean, I& level) {
  const F unit = unit_of<F>(root_code, roots), root = root_code == 0u ? F{} : unit;
  F state[Adam::kMostStates] = {converted<F>(I(mean_code) - kMeanZero) * means.step * unit, root * root};
  adam.update(p, g, state, Adam::kUsualStates);
  // Moments that are not finite start again, so that they cannot spoil the scales of the others.
  const F new_root = square_root(state[1]);
  const auto is_finite = new_root < 0x1p63f;
  mean = is_finite ? state[0] : F{};
  level = bit_cast<I>(is_finite ? new_root : F{}) - kLeastRoot;
}

// Positions between codes have 16 bits of fraction. `per_level` and `per_ratio` are a hair large,
// so that a block's greatest value always gets the last code.
struct RootEncoder {
  RootScale scale;
  i32 low;
  float per_level;

  // `lowest` is the unsigned minimum of the block's levels, which passes over negative ones.
  OPDOCK_INLINE RootEncoder(u32 lowest, i32 highest, u32 random) {
    const i32 high = at_least(highest, 0);
    low = at_least(i32(at_most(lowest, u32(high))), high - kRootSteps * kWidestStep);
    scale = {low + kLeastRoot, i32((u32(high - low) + ((random >> 16) * kRootSteps >> 16)) / kRootSteps)};
    per_level = float((kRootSteps << 16) + 1) / float(at_least(high - low, 1));
  }

  template <class F, class I, class U>
  OPDOCK_INLINE U code(I level, U random) const {
    const I position = converted<I>(converted<F>(at_least(I(level - low), I{})) * per_level);
    const U rounded = (U(at_most(position, I(I{} + (kRootSteps << 16)))) + (random >> 16) + 0x10000u) >> 16;
    return level < 0 ? U{} : rounded;
  }
};

struct MeanEncoder {
  MeanScale scale;
  float per_ratio;

  // Takes the bits of the block's greatest |mean / unit|. The step keeps 16 bits, so that decoded
  // moments give it back exactly.
  OPDOCK_INLINE explicit MeanEncoder(i32 greatest) {
    const float most = bit_cast<float>(greatest);
    const bool counts = most >= 0x1p-40f && most < 0x1p126f;
    const u32 step = (bit_cast<u32>(most * (1.0f / kMeanSteps)) + 0x80u) & ~0xffu;
    scale = {counts ? bit_cast<float>(step) : 0.0f, 0};
    per_ratio = counts ? float((kMeanSteps << 16) + 1) / most : 0.0f;
  }

  template <class I, class F, class U>
  OPDOCK_INLINE U code(F ratio, U random) const {
    const F limit = F{} + float(kMeanSteps << 16);
    const I position = converted<I>(at_most(at_least(F(ratio * per_ratio), F(-limit)), limit));
    return (U(position) + (random & 0xffffu) + u32(kMeanZero << 16)) >> 16;
  }
};

}  // namespace opdock
