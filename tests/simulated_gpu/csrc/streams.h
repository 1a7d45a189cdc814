// Streams, events and the host's waits.
//
// Every kernel really runs at once, on the calling thread. What is simulated is which work is
// known to have ended before which other, in the form of a vector clock for each stream and one
// for the host. memory.h asks these clocks whether a real GPU could have run in another order.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstring>
#include <list>
#include <unordered_map>

#include "context.h"

namespace simulated {

// One kernel, copy or collective. They are numbered in the order in which the host queued them.
struct Launch {
  c10::Stream stream;
  int64_t number;
};

// For each stream, the number of its last launch that is known to have ended.
using Clock = std::unordered_map<c10::Stream, int64_t>;

// A non-blocking copy to the host. Its destination holds NaN until the host has waited for it.
struct CopyToHost {
  Launch launch;
  c10::Storage keeps_alive;
  void* destination;
  std::string bytes;
};

enum SyncDebugMode { kIgnore, kWarn, kRaise };

// These are never destroyed, since tensors are still freed while the process exits.
inline auto& stream_clocks = *new std::unordered_map<c10::Stream, Clock>;
inline auto& host_clock = *new Clock;
inline auto& copies_to_host = *new std::list<CopyToHost>;
inline int64_t launches = 0;
inline std::atomic<int64_t> sync_debug_mode{kIgnore};
inline thread_local c10::StreamId current_stream_ids[kMostDevices] = {};

inline c10::Stream current_stream(c10::Device device) {
  device = with_index(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

inline Launch launch_on(c10::Device device) {
  auto stream = current_stream(device);
  open_context(stream.device_index());
  Lock lock(mutex);
  return {stream, stream_clocks[stream][stream] = ++launches};
}

inline bool has_ended(const Launch& launch) { return host_clock[launch.stream] >= launch.number; }

// Whether the launch must have ended before anything that is queued on this stream from now on.
inline bool is_ordered_before(const Launch& launch, c10::Stream stream) {
  return has_ended(launch) || stream_clocks[stream][launch.stream] >= launch.number;
}

inline void advance(Clock& clock, const Clock& other) {
  for (auto [stream, number] : other) clock[stream] = std::max(clock[stream], number);
}

// What an event notes when it is recorded.
inline Clock clock_of(c10::Stream stream) {
  Lock lock(mutex);
  return stream_clocks[stream];
}

// Let the host wait until the work in this clock has ended, which delivers its copies.
inline void catch_up_with(const Clock& clock) {
  std::list<CopyToHost> delivered;  // freed after the lock is released
  Lock lock(mutex);
  advance(host_clock, clock);
  for (auto next = copies_to_host.begin(); next != copies_to_host.end();) {
    auto copy = next++;
    if (has_ended(copy->launch)) {
      std::memcpy(copy->destination, copy->bytes.data(), copy->bytes.size());
      delivered.splice(delivered.end(), copies_to_host, copy);
    }
  }
}

// Waits are counted as on a real GPU, through torch.cuda.set_sync_debug_mode.
inline void count_wait(const std::string& cause) {
  auto message = "called a synchronizing CUDA operation: " + cause;
  TORCH_CHECK(sync_debug_mode != kRaise, message);
  if (sync_debug_mode == kWarn) TORCH_WARN(message);
}

inline void wait_for_stream(c10::Stream stream, const std::string& cause) {
  count_wait(cause);
  catch_up_with(clock_of(stream));
}

inline void wait_for_device(c10::DeviceIndex device) {
  open_context(device);
  count_wait("synchronize");
  Clock all;
  {
    Lock lock(mutex);
    for (auto& [stream, clock] : stream_clocks) {
      if (stream.device_index() == device) advance(all, clock);
    }
  }
  catch_up_with(all);
}

struct Event {
  c10::Stream stream;
  Clock clock;
};

// Waiting for an earlier step costs nothing, since the GPU has later work to do meanwhile. So this
// counts only if nothing is queued behind the event. A real GPU counts no wait for an event.
inline void wait_for_event(Event& event) {
  Launch last{event.stream, clock_of(event.stream)[event.stream]};
  bool empties_the_queue;
  {
    Lock lock(mutex);
    empties_the_queue = event.clock[event.stream] == last.number && !has_ended(last);
  }
  if (empties_the_queue) count_wait("an event with nothing queued behind it");
  catch_up_with(event.clock);
}

}  // namespace simulated
