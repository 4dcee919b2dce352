// A stand-in libamdhip64.so. The real header checks its signatures and hipDeviceProp_t's layout.
#include <hip/hip_runtime_api.h>

#include "machine.h"

static thread_local int current;

static const std::vector<Card>& cards() {
  static const std::vector<Card> visible = [] {
    const char* mask = getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
    std::vector<Card> found = masked(masked(all_cards(), "ROCR_VISIBLE_DEVICES"), mask);
    const std::vector<std::string> forced = split(setting("HSA_OVERRIDE_GFX_VERSION"), '.');
    for (Card& card : found)
      if (forced.size() == 3) card.arch = "gfx" + forced[0] + forced[1] + forced[2];
    return found;
  }();
  return visible;
}

static int warp_of(int device) { return cards().at(device).arch[3] == '9' ? 64 : 32; }

hipError_t hipGetDeviceCount(int* count) {
  ENTER(hipError_t);
  *count = int(cards().size());
  return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipRuntimeGetVersion(int* version) {
  *version = std::stoi(setting("STAND_IN_VERSION", "60342134"));
  return hipSuccess;
}

hipError_t hipGetLastError() { return hipSuccess; }

const char* hipGetErrorName(hipError_t code) {
  return code == hipErrorIllegalAddress ? "hipErrorIllegalAddress" : "hipErrorUnknown";
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  ENTER(hipError_t);
  const Card& card = cards().at(device);
  memset(properties, 0x55, sizeof *properties);
  snprintf(properties->name, sizeof properties->name, "Stand-in %d", card.physical);
  snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", card.arch.c_str());
  memset(properties->uuid.bytes, 0xa0 + card.physical, sizeof properties->uuid.bytes);
  if (getenv("STAND_IN_NO_UUID")) strncpy(properties->uuid.bytes, "XX", sizeof properties->uuid.bytes);
  properties->integrated = getenv("STAND_IN_INTEGRATED") != nullptr;
  properties->pciDomainID = 1;
  properties->pciBusID = 0xc0 + card.physical;
  properties->pciDeviceID = 2;
  properties->totalGlobalMem = size_t(16 + card.physical) << 30;
  properties->warpSize = warp_of(device);
  properties->multiProcessorCount = 1;  // so grids are capped
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  ENTER(hipError_t);
  if (size_t(device) >= cards().size()) return hipErrorInvalidDevice;
  current = device;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* start) {
  ENTER(hipError_t);
  const std::string image = elf_image(start, EM_AMDGPU);
  if (image.empty()) return hipErrorInvalidImage;
  const std::string target = "amdgcn-amd-amdhsa--" + split(cards().at(current).arch, ':')[0];
  if (image.find(target) == std::string::npos) return hipErrorNoBinaryForGpu;
  *module = reinterpret_cast<hipModule_t>(new Module{current, image});
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  ENTER(hipError_t);
  *function = reinterpret_cast<hipFunction_t>(find_function(*reinterpret_cast<Module*>(module), name));
  return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void** params, void** extra) {
  ENTER(hipError_t);
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (function.device != current) return hipErrorInvalidDevice;
  if (!is_stream_of(stream, current)) return hipErrorInvalidHandle;
  if (extra) return hipErrorInvalidValue;
  const auto outcome = emulate(function.emulated, {gx, gy, gz}, {bx, by, bz}, shared, warp_of(current), params[0]);
  if (outcome == opdock_sim::Outcome::refused) return hipErrorInvalidValue;
  ++stand_in_launches;
  return outcome == opdock_sim::Outcome::finished ? hipSuccess : hipErrorLaunchFailure;
}

extern "C" int stand_in_current_device() { return current; }
