#include "optimizer.h"
// After the vector layer, whose square_root it calls.
#include <opdock/adam.h>

using namespace opdock;

OPDOCK_EXPORT void opdock_adam(const Threads* threads, const Table* table, const StepOptions* step,
                               const Adam::Options* options) {
  run_optimizer<Adam>(*threads, *table, *step, *options);
}
