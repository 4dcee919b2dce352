#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/softmax.h>

OPDOCK_BLOCK(opdock_scaled_masked_softmax, Softmax)
OPDOCK_BLOCK(opdock_scaled_masked_softmax_backward, SoftmaxBackward)
