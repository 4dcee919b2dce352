// A stand-in libcuda.so.1. The real cuda.h checks its signatures, and versions its names.
#include <cuda.h>

#include "machine.h"

static std::vector<Card> cards;
static bool initialised;
static thread_local std::vector<int> contexts;

static int number_of(int device) { return std::stoi(cards.at(device).arch.substr(3)); }
static int current() { return contexts.empty() ? -1 : contexts.back(); }

#define NEEDS_INIT() \
  ENTER(CUresult);   \
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED

CUresult cuInit(unsigned) {
  ENTER(CUresult);
  if (!initialised) cards = masked(all_cards(), "CUDA_VISIBLE_DEVICES");
  initialised = !cards.empty();
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = std::stoi(setting("STAND_IN_VERSION", "13000"));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = code == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }

CUresult cuDeviceGetCount(int* count) {
  NEEDS_INIT();
  *count = int(cards.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  NEEDS_INIT();
  *device = ordinal;
  return size_t(ordinal) < cards.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  NEEDS_INIT();
  snprintf(name, length, "Stand-in %d", cards.at(device).physical);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  NEEDS_INIT();
  memset(uuid->bytes, 0xa0 + cards.at(device).physical, sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  NEEDS_INIT();
  *bytes = size_t(16 + cards.at(device).physical) << 30;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  NEEDS_INIT();
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = number_of(device) / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = number_of(device) % 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = 1;  // so grids are capped
  else if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) *value = getenv("STAND_IN_INTEGRATED") != nullptr;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  NEEDS_INIT();
  *context = reinterpret_cast<CUcontext>(0x7f0000000000 + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  NEEDS_INIT();
  const size_t device = reinterpret_cast<size_t>(context) - 0x7f0000000000;
  if (device >= cards.size()) return CUDA_ERROR_INVALID_CONTEXT;
  contexts.push_back(int(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* start) {
  NEEDS_INIT();
  if (current() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const std::string image = elf_image(start, EM_CUDA);
  if (image.empty()) return CUDA_ERROR_INVALID_IMAGE;
  const auto* header = static_cast<const Elf64_Ehdr*>(start);
  const int built = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
  const int card = number_of(current());
  if (built / 10 != card / 10 || built > card) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = reinterpret_cast<CUmodule>(new Module{current(), image});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  NEEDS_INIT();
  *function = reinterpret_cast<CUfunction>(find_function(*reinterpret_cast<Module*>(module), name));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void** params,
                        void** extra) {
  NEEDS_INIT();
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (function.device != current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (!is_stream_of(stream, current())) return CUDA_ERROR_INVALID_HANDLE;
  if (extra) return CUDA_ERROR_INVALID_VALUE;
  const auto outcome = emulate(function.emulated, {gx, gy, gz}, {bx, by, bz}, shared, 32, params[0]);
  if (outcome == opdock_sim::Outcome::refused) return CUDA_ERROR_INVALID_VALUE;
  ++stand_in_launches;
  return outcome == opdock_sim::Outcome::finished ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

extern "C" int stand_in_current_device() { return current(); }
