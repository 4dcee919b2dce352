// What the parts of the simulated torch device share.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <string>

#include "streams.h"

// Called from _native.py.
#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace opdock_sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 16;

// device.cpp
c10::DeviceIndex current_device();
// The index that `device` means. Throws if there is no such device.
c10::DeviceIndex index_of(c10::Device device);
StreamKey current_stream_of(c10::DeviceIndex device);
StreamKey key_of(const c10::Stream& stream);
// Notes that, on a real GPU, the host would have waited here.
void note_wait(const std::string& cause);
// The CPU generator behind one of this device's, or behind its default one.
at::Generator host_generator(const std::optional<at::Generator>& given, c10::DeviceIndex device);

// memory.cpp
void start_memory(size_t bytes_of_each_device);
c10::DataPtr allocate(size_t bytes, c10::DeviceIndex device);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

// ops.cpp
void start_ops();

}  // namespace opdock_sim
