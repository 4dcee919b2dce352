#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/norm.h>

OPDOCK_BLOCK(opdock_rms_norm, Norm<false>)
OPDOCK_BLOCK(opdock_rms_norm_backward, NormBackward<false>)
