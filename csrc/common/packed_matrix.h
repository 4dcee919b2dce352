// A matrix as `quantize` packs it, for the kernels that multiply by it without unpacking it.
#pragma once

#include <opdock/types.h>

namespace opdock {

// Both `columns` and `group_size` are multiples of this, so no block straddles a row or a group.
constexpr int kBlockCodes = 32;

struct PackedMatrix {
  const u8* codes;
  const char* scales;
  const char* offsets;  // null: symmetric
  i64 rows, columns, bits, group_size;
};

// The arguments of `quantized_linear`, as its definition in opdock.ops packs them.
struct QuantizedLinear {
  const char* x;
  const u8* codes;
  const char* scales;
  const char* offsets;
  const char* bias;  // may be null
  char* out;
  float* scratch;  // on the CPU, for an x too long for the stack
  i64 inputs, rows, columns, bits, group_size, dtype, bias_dtype;

  OPDOCK_INLINE PackedMatrix weight() const { return {codes, scales, offsets, rows, columns, bits, group_size}; }
};

}  // namespace opdock
