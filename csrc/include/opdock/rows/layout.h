// The arguments of a row kernel, as opdock.ops._launch packs them.
#pragma once

#include "../half.h"
#include "pack.h"

namespace opdock {

// A kernel's work is `rows` rows of `width` elements. One worker takes a whole part, which is a run
// of rows. A worker is a thread on the CPU, and a team of threads on a GPU.
struct Grid {
  i64 rows, width, parts, rows_in_part;
  i64 team_bits;  // a team has 2^team_bits threads
};

template <class Arguments>
struct RowsLaunch {
  Grid grid;
  Arguments arguments;
};

// A kernel that needs no sum or maximum of a row may declare `static constexpr bool kSplitsRows = true`.
// Workers then share a long row, in segments of this many columns.
constexpr i64 kSegment = 16384;

template <class Arguments, class = void>
struct SplitsRows { static constexpr bool value = false; };
template <class Arguments>
struct SplitsRows<Arguments, decltype(void(Arguments::kSplitsRows))> {
  static constexpr bool value = Arguments::kSplitsRows;
};

// How a kernel uses a GPU's registers, if it declares `static constexpr Budget kBudget`.
struct Budget {
  int packs = 0, f32_packs = 0;  // of a row, which each thread keeps; for 16-bit tensors and for fp32
  int threads = 256;             // the most in a block, and so in a team
  int blocks = 3;                // of that size, that must fit in one multiprocessor
};
constexpr int kMostKeptPacks = 4;

template <class Arguments, class = void>
struct BudgetOf { static constexpr Budget value{}; };
template <class Arguments>
struct BudgetOf<Arguments, decltype(void(Arguments::kBudget))> {
  static constexpr Budget value = Arguments::kBudget;
};

// What a kernel has found out about a tensor. The host sends none of these.
enum TensorFlag { kStreams = 1, kAligned = 2, kFirstSums = 4, kSecondSums = 8 };

// The memory of one row of a tensor. A mask's dtype may also be kBool.
struct Line {
  char* data;
  DType dtype;
  bool streams = false;     // whether stores should bypass the cache
  bool is_aligned = false;  // whether it is known to start at a multiple of 16 bytes

  OPDOCK_INLINE float operator[](i64 column) const { return load_float(data, column, dtype); }
};
constexpr DType kBool = DType(3);

// A tensor whose rows are evenly spaced. It is false if None was passed.
struct Matrix {
  char* data;
  i32 dtype, flags;
  i64 bytes_apart;

  OPDOCK_INLINE explicit operator bool() const { return data; }
  OPDOCK_INLINE Line operator[](i64 row) const {
    return {data + row * per_thread(bytes_apart), DType(dtype), (flags & kStreams) != 0, (flags & kAligned) != 0};
  }
};

// What a kernel's optional `results()` returns: new tensors that it fills. The CPU writes these faster.
struct Results {
  Matrix *first, *second = nullptr;
};

// A row's indices in three dimensions.
struct Place {
  i64 outer, middle, inner;
};

// The sizes of the last two of those dimensions.
struct Nest {
  i64 middle, inner;

  OPDOCK_INLINE static i64 quotient(i64 a, i64 b) {
    return (a | b) >> 32 ? a / b : u32(a) / u32(b);  // a 32-bit division is far cheaper
  }

  OPDOCK_INLINE Place place_of(i64 row) const {
    const i64 above = quotient(row, per_thread(inner)), outer = quotient(above, per_thread(middle));
    return {outer, above - outer * per_thread(middle), row - above * per_thread(inner)};
  }
};

// A tensor whose rows are transposed or broadcast.
struct Strided {
  char* data;
  i32 dtype, flags;
  Place bytes_apart;

  OPDOCK_INLINE explicit operator bool() const { return data; }
  OPDOCK_INLINE Line operator[](Place at) const {
    const i64 offset = at.outer * per_thread(bytes_apart.outer) +
                       at.middle * per_thread(bytes_apart.middle) +
                       at.inner * per_thread(bytes_apart.inner);
    return {data + offset, DType(dtype), false, (flags & kAligned) != 0};
  }
};

namespace signature {
OPDOCK_LETTER(Value, Matrix, 'M');
OPDOCK_LETTER(Value, Nest, 'N');
OPDOCK_LETTER(Value, Strided, 'S');
}  // namespace signature

}  // namespace opdock
