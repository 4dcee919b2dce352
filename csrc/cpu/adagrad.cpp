#include "optimizer.h"
// After the vector layer, whose square_root it calls.
#include <opdock/adagrad.h>

using namespace opdock;

OPDOCK_EXPORT void opdock_adagrad(const Threads* threads, const Table* table, const StepOptions* step,
                               const Adagrad::Options* options) {
  run_optimizer<Adagrad>(*threads, *table, *step, *options);
}
