#include "rows.h"
// After rows.h, which it is written over.
#include <opdock/blocks/rotary.h>

OPDOCK_BLOCK(opdock_rotary_embedding, Rotary)
