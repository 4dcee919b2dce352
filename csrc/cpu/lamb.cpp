#include "measure.h"
// After the vector layer, whose square_root it calls.
#include <opdock/lamb.h>

using namespace opdock;

OPDOCK_EXPORT void opdock_lamb(const Threads* threads, const Table* table, const StepOptions* step,
                               const Lamb::Options* options) {
  run_optimizer<Lamb>(*threads, *table, *step, *options);
}

OPDOCK_EXPORT void opdock_lamb_measure(const Threads* threads, const Table* table, const StepOptions* step,
                                       const Lamb::Options* options, double* squares) {
  measure<Lamb>(*threads, *table, *step, *options, squares);
}
