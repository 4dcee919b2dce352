#define OPDOCK_LONG_ROWS
#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/bias_gelu.h>

OPDOCK_BLOCK(opdock_bias_gelu, BiasGelu<false>)
OPDOCK_BLOCK(opdock_bias_gelu_backward, BiasGeluBackward<false>)
OPDOCK_BLOCK(opdock_bias_gelu_tanh, BiasGelu<true>)
OPDOCK_BLOCK(opdock_bias_gelu_tanh_backward, BiasGeluBackward<true>)
