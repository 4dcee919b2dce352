// Devices, streams, events and generators. Work is done when a call returns, so none is queued:
// streams.cpp checks that a GPU would have done it in that order.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#define ASKS_HOOKS_FOR_GENERATORS (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 207)
#if !ASKS_HOOKS_FOR_GENERATORS
#include <ATen/core/GeneratorForPrivateuseone.h>
#endif

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>

#include "sim.h"

namespace opdock_sim {
namespace {

int devices;
thread_local c10::DeviceIndex current;
thread_local c10::StreamId current_stream[kMostDevices];
std::atomic<c10::StreamId> last_stream;
auto& default_generators = *new std::vector<at::Generator>;

std::mutex& waits_lock = *new std::mutex;
std::string& waits = *new std::string;  // a line for each, while anyone is counting
int counters;

struct Event {
  std::chrono::steady_clock::time_point time;
  Clock work;
};

Event& event_at(void* event) { return *static_cast<Event*>(event); }

thread_local std::string kernels_race;

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kSim, index_of(device)), id);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return devices; }
  c10::Device getDevice() const override { return {kSim, current}; }
  void setDevice(c10::Device device) const override { current = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current, index_of(device))};
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    host_waits_for_device(index_of({kSim, device}));
    note_wait("synchronize");
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    const c10::DeviceIndex index = device.has_index() ? device.index() : current;
    return c10::Stream(c10::Stream::UNSAFE, {kSim, index}, index < devices ? current_stream[index] : 0);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream_on(device, ++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_on(stream.device(), std::exchange(current_stream[stream.device_index()], stream.id()));
  }
  // A host that is told that work is done knows as much as one that has waited.
  bool queryStream(const c10::Stream& stream) const override { return host_waits(work_so_far(key_of(stream))), true; }
  void synchronizeStream(const c10::Stream& stream) const override {
    queryStream(stream);
    note_wait("Stream.synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    note_record_stream(static_cast<const char*>(data.get()), key_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device, c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "this event belongs to sim:", int(device),
                ", so it cannot be recorded on ", stream.device(), "; make another");
    if (!*event) *event = new Event;
    event_at(*event) = {std::chrono::steady_clock::now(), work_so_far(key_of(stream))};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_waits(key_of(stream), event_at(event).work);
  }
  bool queryEvent(void* event) const override {
    if (event) host_waits(event_at(event).work);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    queryEvent(event);
    note_wait("Event.synchronize");
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "both events must be recorded before their time is read");
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }
};

// It draws what a CPU generator with the same seed would.
struct Generator : c10::GeneratorImpl {
  at::Generator host;

  Generator(c10::DeviceIndex device, at::Generator host)
      : GeneratorImpl({kSim, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override { get_offset(); }
  uint64_t get_offset() const override {
    TORCH_CHECK(false, "a sim generator has no offset, as the CPU's has none. Use get_state and set_state.");
  }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new Generator(device_.index(), host.clone()); }
};

// isBuilt and isAvailable override nothing in older releases of torch.
struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(c10::DeviceIndex device) const override { current = index_of({kSim, device}); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(current, index_of({kSim, device}));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generators.at(index_of({kSim, device}));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(index_of({kSim, device}), at::detail::createCPUGenerator());
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "this storage cannot be resized");
    c10::DataPtr data = allocate(bytes, storage.device().index());
    if (bytes && storage.nbytes()) std::memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

c10::DeviceIndex current_device() { return current; }

c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < devices, "there is no ", device, ", only ", devices,
              " simulated device(s). Ask for more with OPDOCK_SIM=devices=N.");
  return device.has_index() ? device.index() : current;
}

StreamKey current_stream_of(c10::DeviceIndex device) { return {device, current_stream[device]}; }
StreamKey key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

void note_wait(const std::string& cause) {
  const std::lock_guard<std::mutex> held(waits_lock);
  if (counters) waits += cause + '\n';
}

at::Generator host_generator(const std::optional<at::Generator>& given, c10::DeviceIndex device) {
  const at::Generator& own = given && given->defined() ? *given : default_generators.at(device);
  TORCH_CHECK(own.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
              own.device().type(), "'");
  return static_cast<Generator*>(own.unsafeGetGeneratorImpl())->host;
}

// False if another package has taken torch's one slot for an outside device.
SIM_EXPORT bool sim_start(int count, size_t bytes_of_each_device, bool checks_races) {
  if (at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(kSim)) return false;
  devices = count;
  c10::impl::DeviceGuardImplRegistrar(kSim, new Guard);
  const auto hooks = new Hooks;
  at::RegisterPrivateUse1HooksInterface(hooks);
#if !ASKS_HOOKS_FOR_GENERATORS
  at::_GeneratorRegister([hooks](c10::DeviceIndex device) { return hooks->getNewGenerator(device); });
#endif
  start_streams(checks_races);
  start_memory(bytes_of_each_device);
  start_ops();
  return true;
}

SIM_EXPORT void sim_add_default_generator(c10::GeneratorImpl* generator) {
  default_generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// The emulator calls this, and nothing may be thrown through it.
SIM_EXPORT void sim_note_kernels_access(const char* address, int device, bool is_write) {
  try {
    note_use(current_stream_of(device), {address, address + 1, is_write}, "a kernel");
  } catch (const std::runtime_error& race) {
    kernels_race = race.what();
  }
}

// The race in this thread's last launch, or an empty text.
SIM_EXPORT const char* sim_take_kernels_race() {
  static thread_local std::string taken;
  taken = std::exchange(kernels_race, "");
  return taken.c_str();
}

// Adds or removes a counter, and returns the waits since the oldest one began.
SIM_EXPORT const char* sim_count_waits(int change) {
  static thread_local std::string copy;
  const std::lock_guard<std::mutex> held(waits_lock);
  copy = waits;
  if ((counters += change) == 0) waits.clear();
  return copy.c_str();
}

}  // namespace opdock_sim
