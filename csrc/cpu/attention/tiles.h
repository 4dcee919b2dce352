// Moves tiles of a head's rows between tensors of any dtype and a thread's fp32 scratch memory.
#pragma once

#include "product.h"

namespace opdock::attention {

// The most queries, and the most keys, in a tile. opdock.ops._builtin.attention sizes the scratch by them.
constexpr int kQueries = 128, kKeys = 64;

OPDOCK_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
OPDOCK_INLINE i64 steps(i64 size, i64 step) { return (size + step - 1) / step; }
OPDOCK_INLINE i64 padded(i64 size) { return steps(size, kStrip) * kStrip; }

OPDOCK_INLINE void clear(float* data, i64 count) { __builtin_memset(data, 0, count * sizeof(float)); }

// Hands out parts of one thread's scratch memory.
struct Scratch {
  float* next;

  OPDOCK_INLINE float* take(i64 count) { return (next += count) - count; }
};

// One head of a tensor.
struct Head {
  Line first;
  i64 bytes_apart, size;

  OPDOCK_INLINE Head(const Strided& tensor, i64 batch, i64 head, i64 size)
      : first(tensor[{batch, head, 0}]), bytes_apart(tensor.bytes_apart.inner), size(size) {}

  // Elements past the row's end read as zero, and are not written.
  OPDOCK_INLINE Floats read(i64 row, i64 column) const {
    const char* data = first.data + row * bytes_apart;
    return column + kLanes <= size ? load(data, column, first.dtype) : read_tail(data, column, size, first.dtype);
  }

  OPDOCK_INLINE void write(i64 row, i64 column, Floats x) const {
    char* data = first.data + row * bytes_apart;
    column + kLanes <= size ? store(data, column, first.dtype, x) : write_tail(data, column, size, first.dtype, x);
  }

  // The hardware does not foresee rows that lie far apart. This never faults.
  OPDOCK_INLINE void prefetch(i64 row) const {
    for (i64 byte = 0; byte < size * size_of(first.dtype); byte += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(u64(first.data) + row * bytes_apart + byte));
  }

 private:
  __attribute__((noinline, cold)) static Floats read_tail(const char* data, i64 column, i64 size, DType dtype) {
    Floats x{};
    for (int lane = 0; column + lane < size; ++lane) x[lane] = load_float(data, column + lane, dtype);
    return x;
  }

  __attribute__((noinline, cold)) static void write_tail(char* data, i64 column, i64 size, DType dtype, Floats x) {
    char narrowed[sizeof x];
    store(narrowed, 0, dtype, x);
    if (column < size) __builtin_memcpy(data + column * size_of(dtype), narrowed, (size - column) * size_of(dtype));
  }
};

OPDOCK_INLINE void transpose(Floats (&square)[kLanes]) {
  OPDOCK_UNROLL for (int round = 1; round < kLanes; round *= 2) interleave_halves(square);
}

// A tile with a row in each lane: [strip of rows][padded size][kStrip].
struct Transposed {
  float* data;
  i64 size;

  OPDOCK_INLINE Transposed(Scratch& scratch, i64 width) : data(scratch.take(kQueries * padded(width))), size(padded(width)) {}

  // The strip that starts at this row.
  OPDOCK_INLINE float* strip(i64 row) const { return data + row * size; }
  OPDOCK_INLINE float* at(u64 row, u64 column) const { return strip(row - row % kStrip) + column * kStrip + row % kStrip; }

  // The last strip is filled up with zeros.
  void read(const Head head, i64 first, i64 count, float factor) const {
    for (i64 row = 0; row < padded(count); row += kLanes) {
      for (int i = 0; i < kLanes; ++i) head.prefetch(first + row + kLanes + i);
      for (i64 column = 0; column < head.size; column += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = row + i < count ? head.read(first + row + i, column) * factor : Floats{};
        transpose(square);
        float* const to = at(row, column);
        OPDOCK_UNROLL for (int i = 0; i < kLanes; ++i) put(to + i * kStrip, square[i]);
      }
    }
  }

  // Each row is multiplied by its own factor.
  void write(const Head head, i64 first, i64 count, const float* factors) const {
    for (i64 row = 0; row < count; row += kLanes)
      for (i64 column = 0; column < head.size; column += kLanes) {
        Floats square[kLanes];
        OPDOCK_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = get(at(row, column) + i * kStrip) * get(factors + row);
        transpose(square);
        for (int i = 0; i < least(kLanes, count - row); ++i) head.write(first + row + i, column, square[i]);
      }
  }
};

// Rows in strips of columns: [strip of columns][height][kStrip].
struct Strips {
  float* data;
  i64 height;

  OPDOCK_INLINE Strips(Scratch& scratch, i64 height, i64 width) : data(scratch.take(height * padded(width))), height(height) {}

  OPDOCK_INLINE float* at(u64 row, u64 column) const { return data + (column - column % kStrip) * height + row * kStrip + column % kStrip; }

  void read(const Head head, i64 first, i64 count, float factor) const {
    for (i64 row = 0; row < count; ++row)
      for (i64 column = 0; column < padded(head.size); column += kLanes) put(at(row, column), head.read(first + row, column) * factor);
  }

  void write(const Head head) const {
    for (i64 row = 0; row < height; ++row)
      for (i64 column = 0; column < head.size; column += kLanes) head.write(row, column, get(at(row, column)));
  }
};

// Chosen rows, one after another.
struct Gathered {
  float* data;
  i64 size;

  OPDOCK_INLINE Gathered(Scratch& scratch, i64 width) : data(scratch.take(kKeys * padded(width))), size(padded(width)) {}

  OPDOCK_INLINE Left as_it_is() const { return {data, size, 1}; }
  OPDOCK_INLINE Left transposed() const { return {data, 1, size}; }

  __attribute__((noinline)) void read(const Head& head, const i64* rows, i64 count) const {
    if (head.first.dtype == DType::f32) read_as<DType::f32>(head, rows, count);
    else if (head.first.dtype == DType::bf16) read_as<DType::bf16>(head, rows, count);
    else read_as<DType::f16>(head, rows, count);
  }

 private:
  template <DType kDType>
  OPDOCK_INLINE void read_as(Head head, const i64* rows, i64 count) const {
    head.first.dtype = kDType;
    float* to = data;
    for (i64 i = 0, apart = size; i < count; ++i, to += apart) {
      const i64 row = rows[i];
      head.prefetch(row + 8);
      for (i64 column = 0; column < head.size; column += kLanes) put(to + column, head.read(row, column));
    }
  }
};

}  // namespace opdock::attention
