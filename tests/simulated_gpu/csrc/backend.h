// The interfaces through which torch's C++ code asks for devices, streams, events and timers.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "generators.h"
#include "memory.h"

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

inline DeviceIndex exchange_device(DeviceIndex index) {
  return index < 0 ? current_device : std::exchange(current_device, index);
}

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return visible_device_count(); }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { exchange_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }

  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, exchange_device(device.index())};
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }

  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> count{0};
    return Stream(Stream::UNSAFE, with_index(device), ++count);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*is_high_priority*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    auto before = current_stream(stream.device());
    current_stream_ids[before.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event{stream, clock_of(stream)}));
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (event) advance(stream_clocks[stream], static_cast<Event*>(event)->clock);
  }

  // Asked whether work has ended, the device says yes. From then on the host knows that it has.
  bool queryEvent(void* event) const override {
    if (event) catch_up_with(static_cast<Event*>(event)->clock);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    catch_up_with(clock_of(stream));
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) wait_for_event(*static_cast<Event*>(event));
  }

  void synchronizeStream(const Stream& stream) const override { wait_for_stream(stream, "stream"); }

  void synchronizeDevice(DeviceIndex index) const override {
    wait_for_device(index < 0 ? current_device : index);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Lock lock(mutex);
    if (auto* block = block_of(pointer)) block->recorded_streams.insert(stream);
  }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override { start_cuda(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(DeviceIndex index) const override { return has_context[index]; }
  DeviceIndex deviceCount() const override { return visible_device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  void setCurrentDevice(DeviceIndex index) const override { exchange_device(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return exchange_device(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

// Without CUPTI, the profiler times each operator through these. The defaults of a CPU build raise
// an error and print its backtrace for every operator, which is so slow that it looks like a hang.
struct ProfilerEvents : torch::profiler::impl::ProfilerStubs {
  using Timestamp = torch::profiler::impl::ProfilerVoidEventStub;

  void record(DeviceIndex* device, Timestamp* event, int64_t* cpu_ns) const override {
    *event = std::make_shared<int64_t>(c10::getTime());
    if (device) *device = current_device;
    if (cpu_ns) *cpu_ns = c10::getTime();
  }

  float elapsed(const Timestamp* start, const Timestamp* end) const override {
    return (*static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get())) / 1e3;
  }

  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> function) const override { function(current_device); }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void synchronize() const override {}
};

// DDP times its first iterations for its own log.
struct ReducerTimer : c10d::Timer {
  explicit ReducerTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace simulated
