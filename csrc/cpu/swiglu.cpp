#define OPDOCK_LONG_ROWS
#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/swiglu.h>

OPDOCK_BLOCK(opdock_swiglu, Swiglu)
OPDOCK_BLOCK(opdock_swiglu_backward, SwigluBackward)
