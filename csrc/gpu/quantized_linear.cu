// A linear layer for a few rows of input. For many, the op unpacks tiles for a dense product instead.
#include <opdock/kernel.h>

#include "quantized_product.h"

OPDOCK_REVISION(1)

using namespace opdock;

namespace {

template <DType kType>
OPDOCK_INLINE void multiply(const QuantizedLinear& a) {
  const int member = thread_index() % kTeam;
  for (i64 base = i64(block_index()) * kTeams; base < a.rows; base += i64(block_count<kThreads>()) * kTeams) {
    const i64 row = base + thread_index() / kTeam;
    for (i64 first = 0; first < a.inputs; first += kInputs) {
      const int inputs = row < a.rows ? int(lesser(kInputs, a.inputs - first)) : 0;
      float sums[kInputs];
      multiply_packed<kType>(a.weight(), row, a.x + first * a.columns * size_of(kType), inputs, sums);
      if (member >= inputs) continue;
      float sum = sums[0];
      OPDOCK_UNROLL for (int m = 1; m < kInputs; ++m) sum = member == m ? sums[m] : sum;
      if (a.bias) sum += load_float(a.bias, row, DType(a.bias_dtype));
      store_float(a.out, (first + member) * a.rows + row, kType, sum);
    }
  }
}

}  // namespace

OPDOCK_KERNEL_UP_TO(kThreads) opdock_quantized_linear(const Launch<QuantizedLinear> launch) {
  const QuantizedLinear& a = launch.arguments;
  if (DType(a.dtype) == DType::f32) multiply<DType::f32>(a);
  else if (DType(a.dtype) == DType::bf16) multiply<DType::bf16>(a);
  else multiply<DType::f16>(a);
}
