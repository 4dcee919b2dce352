#include "optimizer.h"

#include <opdock/lion.h>

using namespace opdock;

OPDOCK_EXPORT void opdock_lion(const Threads* threads, const Table* table, const StepOptions* step,
                               const Lion::Options* options) {
  run_optimizer<Lion>(*threads, *table, *step, *options);
}
