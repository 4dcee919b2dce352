// The arguments of the transformer blocks, as opdock.ops._blocks._launch packs them.
//
// The includer defines per_thread, as device.h does.
#pragma once

#include "../types.h"

namespace opdock::blocks {

// A kernel's work is `rows` rows of `width` elements. One worker takes a whole part, which is a run
// of rows. A worker is a thread on the CPU, and a team of threads on a GPU.
struct Grid {
  i64 rows, width, parts, rows_in_part;
  i64 team_bits;  // a team has 2^team_bits threads
};

// A kernel with no sum along its rows may cut them into segments, so that long rows are shared out.
enum class Cut { never, into_segments };
constexpr i64 kSegment = 16384;

// One row of a tensor. A mask's dtype may also be kBool.
struct Line {
  char* data;
  DType dtype;
  bool streams = false;  // whether stores should bypass the cache
};
constexpr DType kBool = DType(3);

// Rows with evenly spaced starts. An absent tensor has no data.
struct Matrix {
  char* data;
  i32 dtype, streams;
  i64 bytes_apart;

  OPDOCK_INLINE explicit operator bool() const { return data; }
  OPDOCK_INLINE Line operator[](i64 row) const {
    return {data + row * per_thread(bytes_apart), DType(dtype), streams != 0};
  }
};

// The new tensors that a kernel fills.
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
    return (a | b) >> 32 ? a / b : u32(a) / u32(b);  // the second is far cheaper
  }

  OPDOCK_INLINE Place place_of(i64 row) const {
    const i64 above = quotient(row, per_thread(inner)), outer = quotient(above, per_thread(middle));
    return {outer, above - outer * per_thread(middle), row - above * per_thread(inner)};
  }
};

// Rows that are transposed or broadcast.
struct Strided {
  char* data;
  i64 dtype;
  Place bytes_apart;

  OPDOCK_INLINE explicit operator bool() const { return data; }
  OPDOCK_INLINE Line operator[](Place at) const {
    const i64 offset = at.outer * per_thread(bytes_apart.outer) +
                       at.middle * per_thread(bytes_apart.middle) +
                       at.inner * per_thread(bytes_apart.inner);
    return {data + offset, DType(dtype)};
  }
};

}  // namespace opdock::blocks
