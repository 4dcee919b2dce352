// Adam and AdamW.
#include <optimizer.h>  // from csrc/cpu or csrc/gpu

#include "adam.h"

OPDOCK_REVISION(1)

using namespace opdock;

OPDOCK_OPTIMIZER(opdock_adam, Adam)
