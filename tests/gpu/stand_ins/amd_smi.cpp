// A stand-in libamd_smi.so. It ignores masks, and lists the cards backwards, each in its own socket.
// No package has amdsmi.h, so these types follow AMD's Python binding, amdsmi 7.0.2.
#include <cstdint>

#include "machine.h"

struct EnumerationInfo {
  uint32_t drm_render, drm_card, hsa_id, hip_id;
  char hip_uuid[256];
};

struct Address {
  uint64_t function : 3, device : 5, bus : 8, domain : 48;
};

struct EngineUsage {
  uint32_t gfx, umc, mm, reserved[13];
};

enum { kInitGpus = 2, kVram = 0, kGtt = 2, kNotInit = 32 };
constexpr size_t kFirstHandle = 0x7f0000000000;
static bool initialised;

extern "C" {

int amdsmi_init(uint64_t flags) {
  ENTER(int);
  initialised = flags == kInitGpus;
  return 0;
}

int amdsmi_get_socket_handles(uint32_t* count, size_t* sockets) {
  if (!initialised) return kNotInit;
  if (!sockets) *count = all_cards().size();
  for (uint32_t i = 0; sockets && i < *count; ++i) sockets[i] = kFirstHandle + *count - 1 - i;
  return 0;
}

int amdsmi_get_processor_handles(size_t socket, uint32_t* count, size_t* cards) {
  *count = 1;
  if (cards) *cards = socket;
  return 0;
}

#ifndef BEFORE_ROCM_6_4
int amdsmi_get_gpu_enumeration_info(size_t card, EnumerationInfo* info) {
  const bool has_none = getenv("STAND_IN_NO_UUID");
  const std::string digits(16, has_none ? '0' : char(0xa0 + card - kFirstHandle));
  strcpy(info->hip_uuid, ("GPU-" + digits).c_str());
  return 0;
}
#endif

int amdsmi_get_gpu_device_bdf(size_t card, Address* address) {
  ENTER(int);
  *address = {0, 2, 0xc0 + card - kFirstHandle, 1};
  return 0;
}

int amdsmi_get_gpu_memory_total(size_t card, int pool, uint64_t* bytes) {
  const Load load = load_of(card - kFirstHandle);
  *bytes = pool == (getenv("STAND_IN_INTEGRATED") ? kGtt : kVram) ? load.total : 1 << 20;
  return load.error;
}

int amdsmi_get_gpu_memory_usage(size_t card, int, uint64_t* bytes) {
  *bytes = load_of(card - kFirstHandle).used;
  return 0;
}

int amdsmi_get_gpu_activity(size_t card, EngineUsage* usage) {
  const int busy = load_of(card - kFirstHandle).busy;
  *usage = {uint16_t(busy), uint32_t(100 - busy)};
  return 0;
}
}
