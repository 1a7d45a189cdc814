// Each device has a random number generator of its own, which draws other numbers than the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Generator.h>

#include "context.h"

namespace simulated {

struct DeviceGenerator : c10::GeneratorImpl {
  static constexpr uint64_t kSalt = 0x9E3779B9;
  at::Generator on_host = at::detail::createCPUGenerator();

  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return on_host.current_seed() ^ kSalt; }
  uint64_t seed() override { return on_host.seed() ^ kSalt; }
  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  uint64_t get_offset() const override { return on_host.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    on_host.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->on_host = on_host.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto* generators = new at::Generator[kMostDevices];
  if (device < 0) device = current_device;
  Lock lock(mutex);
  if (!generators[device].defined()) {
    generators[device] = at::make_generator<DeviceGenerator>(device);
  }
  return generators[device];
}

// While this exists, CPU kernels draw from a device's generator. Many of them, such as dropout's,
// take no generator as an argument, so the two swap their states.
class DrawingFrom {
 public:
  explicit DrawingFrom(const at::Generator& generator) : generator_(generator) { swap(); }
  ~DrawingFrom() { swap(); }

 private:
  void swap() {
    at::Generator of_host = at::detail::getDefaultCPUGenerator();
    auto state = of_host.get_state();
    of_host.set_state(generator_.get_state());
    generator_.set_state(state);
  }

  at::Generator generator_;
};

}  // namespace simulated
