#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/norm.h>

OPDOCK_BLOCK(opdock_layer_norm, Norm<true>)
OPDOCK_BLOCK(opdock_layer_norm_backward, NormBackward<true>)
