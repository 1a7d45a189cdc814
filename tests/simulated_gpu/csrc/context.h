// The state of CUDA in this process: whether it has started, and which devices it has opened.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

// From driver.c.
extern "C" int cuInit(int flags);
extern "C" int visible_device_count();

namespace simulated {

constexpr int kMostDevices = 16;

inline thread_local c10::DeviceIndex current_device = 0;
inline std::atomic<pid_t> started_in{0};
inline std::atomic<bool> has_context[kMostDevices];

// One lock guards all that the simulator records, since autograd and gloo have threads of their
// own. No tensor may be freed under it, because that can wait for Python's lock.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline void keep_the_lock_usable_after_a_fork() {
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                 [] { new (&mutex) std::recursive_mutex; });
}

inline bool is_in_bad_fork() { return started_in != 0 && started_in != getpid(); }

inline void start_cuda() {
  TORCH_CHECK(!is_in_bad_fork(), "CUDA error: initialization error (it was used after a fork)");
  TORCH_CHECK(visible_device_count() > 0, "No CUDA GPUs are available");
  if (started_in.exchange(getpid()) == 0) cuInit(0);
}

// A real context takes hundreds of megabytes of its GPU, so a rank should open only its own.
inline void open_context(c10::DeviceIndex device) {
  if (has_context[device] && !is_in_bad_fork()) return;
  start_cuda();
  TORCH_CHECK(device < visible_device_count(), "CUDA error: invalid device ordinal");
  has_context[device] = true;
}

inline c10::Device with_index(c10::Device device) {
  return device.has_index() ? device : c10::Device(c10::kCUDA, current_device);
}

}  // namespace simulated
