// Device memory and pinned memory. Both are host memory, with an exact record of each allocation.
#include <torch/version.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "../emulator/launch.h"
#include "sim.h"

// From this release, torch.accelerator can ask an allocator for its figures.
#define HAS_DEVICE_ALLOCATOR (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209)
#if HAS_DEVICE_ALLOCATOR
#include <c10/core/CachingDeviceAllocator.h>
#endif

namespace opdock_sim {
namespace {

constexpr c10::DeviceIndex kPinned = -1;
// As on a GPU. It is also the gap after each allocation, where a kernel that overruns is caught.
constexpr size_t kAlignment = 256;

struct Allocation {
  size_t bytes;
  c10::DeviceIndex device;
};

struct Usage {
  size_t allocated, peak;
};

// Never destroyed, since tensors can outlive this library's statics.
std::mutex& lock = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;
Usage usage[kMostDevices];
size_t capacity;

void release(void* address) {
  note_release(static_cast<char*>(address));
  {
    const std::lock_guard<std::mutex> held(lock);
    const auto found = allocations.find(static_cast<char*>(address));
    if (found->second.device != kPinned) usage[found->second.device].allocated -= found->second.bytes;
    allocations.erase(found);
  }
  std::free(address);
}

void* acquire(size_t bytes, c10::DeviceIndex device) {
  if (bytes == 0) return nullptr;
  const std::lock_guard<std::mutex> held(lock);
  TORCH_CHECK_WITH(OutOfMemoryError, device == kPinned || bytes <= capacity - usage[device].allocated,
                   "sim:", int(device), " is out of memory. Tried to allocate ", bytes, " bytes, and ",
                   capacity - usage[device].allocated, " of its ", capacity,
                   " are free. Free some tensors, or give it more with OPDOCK_SIM=memory=SIZE.");
  void* address = nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, posix_memalign(&address, kAlignment, bytes + kAlignment) == 0,
                   "the host has no ", bytes, " bytes left for the simulated device.");
  allocations[static_cast<char*>(address)] = {bytes, device};
  if (device != kPinned) {
    usage[device].allocated += bytes;
    usage[device].peak = std::max(usage[device].peak, usage[device].allocated);
  }
  return address;
}

bool find(const void* address, c10::DeviceIndex device, Range* range) {
  const std::lock_guard<std::mutex> held(lock);
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin()) return false;
  const auto& [begin, allocation] = *--after;
  *range = {begin, allocation.bytes};
  return allocation.device == device && range->holds(address, 1);
}

Usage read_usage(int device, bool reset_peak = false) {
  const std::lock_guard<std::mutex> held(lock);
  if (reset_peak) usage[device].peak = usage[device].allocated;
  return usage[device];
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = acquire(bytes, kPinned);
    if (address) note_allocation(static_cast<char*>(address), bytes, {kPinned, 0});
    return {address, address, release, c10::Device(c10::DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

#if HAS_DEVICE_ALLOCATOR
struct AllocatorStats : c10::DeviceAllocator {
  bool initialized() { return true; }
  void emptyCache(c10::MempoolId_t) {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) {
    note_record_stream(static_cast<const char*>(data.get()), key_of(stream));
  }
  void resetAccumulatedStats(c10::DeviceIndex) {}
  void resetPeakStats(c10::DeviceIndex device) { read_usage(index_of({kSim, device}), true); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) {
    return {capacity - read_usage(index_of({kSim, device})).allocated, capacity};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) {
    const Usage now = read_usage(index_of({kSim, device}));
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = now.allocated;
    stats.allocated_bytes[0].peak = now.peak;
    stats.reserved_bytes = stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
};
#else
using AllocatorStats = c10::Allocator;
#endif

struct DeviceAllocator : AllocatorStats {
  c10::DataPtr allocate(size_t bytes) override { return opdock_sim::allocate(bytes, current_device()); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

}  // namespace

c10::DataPtr allocate(size_t bytes, c10::DeviceIndex device) {
  void* address = acquire(bytes, device);
  if (address) note_allocation(static_cast<char*>(address), bytes, current_stream_of(device));
  return {address, address, release, c10::Device(kSim, device)};
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  Range range;
  return find(address, kPinned, &range);
}

void start_memory(size_t bytes_of_each_device) {
  capacity = bytes_of_each_device;
  c10::SetAllocator(kSim, device_allocator());
  // A fork must not copy the lock while another thread holds it.
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
}

SIM_EXPORT void sim_usage(int device, bool reset_peak, Usage* answer) { *answer = read_usage(device, reset_peak); }

SIM_EXPORT bool sim_find_allocation(const void* address, int device, Range* range) {
  return find(address, c10::DeviceIndex(device), range);
}

}  // namespace opdock_sim
