// A stand-in libnvidia-ml.so.1, checked by the real nvml.h. As the real one does, it ignores masks.
// A card that cannot say how busy it is stands for a MIG instance.
#include <nvml.h>

#include "machine.h"

static bool initialised;

static Load load_of(nvmlDevice_t device) { return load_of(reinterpret_cast<size_t>(device) - 0x7f0000000000); }

nvmlReturn_t nvmlInit_v2() {
  ENTER(nvmlReturn_t);
  initialised = true;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t code) {
  return code == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "Unknown Error";
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  ENTER(nvmlReturn_t);
  if (!initialised) return NVML_ERROR_UNINITIALIZED;
  for (const Card& card : all_cards()) {
    std::string name = load_of(card.physical).busy < 0 ? "MIG" : "GPU";
    for (int bytes : {4, 2, 2, 2, 6}) {
      name += '-';
      while (bytes--) name += "a" + std::to_string(card.physical);
    }
    if (name != uuid) continue;
    *device = reinterpret_cast<nvmlDevice_t>(0x7f0000000000 + card.physical);
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  if (getenv("STAND_IN_INTEGRATED")) return NVML_ERROR_NOT_SUPPORTED;
  const Load load = load_of(device);
  memory->total = load.total;
  memory->used = load.used;
  memory->free = load.total - load.used;
  return nvmlReturn_t(load.error);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  const int busy = load_of(device).busy;
  if (busy < 0) return NVML_ERROR_NOT_SUPPORTED;
  rates->gpu = busy;
  rates->memory = 100 - busy;
  return NVML_SUCCESS;
}
