// Kernels over the rows of tensors, from one source: SIMD and torch's threads on the CPU, and a
// team of threads for each row on a GPU. docs/kernel-headers.md lists the public names.
//
// OPDOCK_ROWS(name, Arguments) makes a kernel that calls arguments(row) for every row.
#pragma once

#include "kernel.h"

#if OPDOCK_GPU
#include "rows/gpu.h"
#else
#include "rows/cpu.h"
#endif
#include "rows/functions.h"
