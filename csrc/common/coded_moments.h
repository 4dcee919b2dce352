// Adam's moments in 8 bits each, as docs/optimizers.md lays them out. opdock.ops._multi_tensor._codes
// does the same in torch. F, I and U are float, i32 and u32 on a GPU, and vectors of those on the CPU.
#pragma once

#include "adam.h"

namespace opdock {

constexpr int kBlock = 256;              // elements that share their scales
constexpr int kBlockBytes = kBlock + 8;  // their codes, then a MeanScale or a RootScale
constexpr i32 kRootSteps = 254, kMeanSteps = 127, kMeanZero = 128;
constexpr i32 kLeastRoot = 0x20000000;  // the bits of 2^-63, below which a square is subnormal
constexpr u32 kInvalidRoot = 0x5f000000;  // those of 2^63; a NaN's are greater
constexpr i32 kWidestStep = 792624;     // so a block's roots span at most a factor of 2^24

struct MeanScale {
  float step;
  u32 unused;
};

// On a float's bits, which are nearly its logarithm.
struct RootScale {
  i32 least, step;
};

// Rounding needs 32 bits of noise for each element: the high half for its root, and the low half
// for its mean. Each half moves on by an irrational share of its range from one element to the
// next, and from one step to the next. So roundings even out sooner than independent ones would.
constexpr u32 kNoiseStride = 0xc13f91e1u;

struct CodedAdam : Adam {
  u32 turn;

  OPDOCK_INLINE CodedAdam(const Options& o, u32 step)
      : Adam(o, step), turn((step * 0x9e3779b9u & 0xffff0000u) | (step * 0x6a09e667u >> 16)) {}

  OPDOCK_INLINE u32 noise_for(u32 place, u32 element) const {
    return noise_key(place, 0) + turn + element * kNoiseStride;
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

template <class T>
OPDOCK_INLINE T at_least(T a, T b) { return a > b ? a : b; }
template <class T>
OPDOCK_INLINE T at_most(T a, T b) { return a < b ? a : b; }

// What a mean is measured in: its element's root. It is not zero even where the root is.
template <class F, class U>
OPDOCK_INLINE F unit_of(U root_code, RootScale scale) {
  return bit_cast<F>(U(root_code * u32(scale.step) + (u32(scale.least) - u32(scale.step))));
}

template <class I, class F, class U>
OPDOCK_INLINE void decode(U mean_code, U root_code, MeanScale means, RootScale roots, F& mean, F& square) {
  const F unit = unit_of<F>(root_code, roots);
  mean = converted<F>(I(mean_code) - kMeanZero) * means.step * unit;
  square = root_code == 0u ? F{} : unit * unit;
}

// Moments that are not finite start again, so that they cannot spoil the scales of the others.
template <class F, class U>
OPDOCK_INLINE void reset_if_invalid(F& mean, U& root_bits) {
  const auto is_valid = root_bits < kInvalidRoot;
  mean = is_valid ? mean : F{}, root_bits = is_valid ? root_bits : U{};
}

// How far a root lies above kLeastRoot. One that counts as zero wraps round, so a minimum passes over it.
template <class U>
OPDOCK_INLINE U level_of(U root_bits) {
  return root_bits - u32(kLeastRoot);
}

// A position between codes has 16 bits of fraction. The noise that is added to it keeps clear of
// both ends of its range, so a block's extremes get their codes though their positions are inexact.
template <class U>
OPDOCK_INLINE U rounded(U position, U noise, u32 first_code) {
  return (position + ((noise & 0xfffcu) | (first_code << 16 | 2u))) >> 16;
}

struct RootEncoder {
  RootScale scale;
  float per_bit;

  OPDOCK_INLINE RootEncoder(u32 lowest_level, u32 greatest_bits, u32 noise) {
    const i32 high = at_least(i32(level_of(greatest_bits)), 0);
    const i32 low = at_least(i32(at_most(lowest_level, u32(high))), high - kRootSteps * kWidestStep);
    scale = {low + kLeastRoot, i32((u32(high - low) + ((noise >> 16) * kRootSteps >> 16)) / kRootSteps)};
    per_bit = float(kRootSteps << 16) / float(at_least(high - low, 1));
  }

  template <class F, class I, class U>
  OPDOCK_INLINE U code(U root_bits, U noise) const {
    const I above = at_least(I(I(root_bits) - scale.least), I{});
    const U code = rounded(U(converted<I>(converted<F>(above) * per_bit)), U(noise >> 16), 1);
    return I(root_bits) < kLeastRoot ? U{} : code;
  }
};

struct MeanEncoder {
  MeanScale scale;
  float per_ratio;

  // Takes the block's greatest |mean / unit|. The step keeps 16 bits, so that decoded moments give
  // it back exactly.
  OPDOCK_INLINE explicit MeanEncoder(u32 greatest_bits) {
    const float most = bit_cast<float>(greatest_bits);
    const bool counts = most >= 0x1p-40f && most < 0x1p126f;
    const u32 step = (bit_cast<u32>(most * (1.0f / kMeanSteps)) + 0x80u) & ~0xffu;
    scale = {counts ? bit_cast<float>(step) : 0.0f, 0};
    per_ratio = counts ? float(kMeanSteps << 16) / most : 0.0f;
  }

  template <class I, class F, class U>
  OPDOCK_INLINE U code(F ratio, U noise) const {
    return rounded(U(converted<I>(ratio * per_ratio)), noise, kMeanZero);
  }
};

}  // namespace opdock
