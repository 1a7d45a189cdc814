// Device memory and pinned memory. Both are the host's, with CUDA's limit and rules on top.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <map>
#include <set>
#include <unordered_set>

#include "streams.h"

namespace simulated {

constexpr int64_t kDeviceBytes = int64_t{4} << 30;

struct Usage {
  int64_t current = 0, peak = 0, limit = kDeviceBytes;

  void add(int64_t bytes) { peak = std::max(peak, current += bytes); }
};

struct Block;
inline Usage device_usage[kMostDevices], pinned_usage;
inline auto& live_blocks = *new std::set<Block*>;
inline auto& pinned_sizes = *new std::map<const void*, int64_t>;
// By the stream that owned it: the other streams' last uses of memory that has been freed.
inline auto& uses_of_freed_memory = *new std::unordered_map<c10::Stream, std::vector<Launch>>;

// One allocation. As in torch's caching allocator, it belongs to the stream that was current when
// it was made, and that stream may reuse it as soon as it is freed.
struct Block {
  c10::Storage on_host;
  int64_t bytes;
  c10::Stream owner;
  std::optional<Launch> last_write;
  Clock last_uses;
  std::unordered_set<c10::Stream> recorded_streams;  // by Tensor.record_stream

  Block(c10::Storage storage, c10::Device device)
      : on_host(std::move(storage)), bytes(on_host.nbytes()), owner(current_stream(device)) {
    open_context(owner.device_index());
    Lock lock(mutex);
    if (bytes > 0) require_safe_reuse();
    auto& usage = device_usage[owner.device_index()];
    TORCH_CHECK_WITH(OutOfMemoryError, usage.current + bytes <= usage.limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes. ", usage.current,
                     " of ", usage.limit, " are in use.");
    usage.add(bytes);
    live_blocks.insert(this);
  }

  ~Block() {
    Lock lock(mutex);
    device_usage[owner.device_index()].add(-bytes);
    live_blocks.erase(this);
    for (auto [stream, number] : last_uses) {
      if (stream != owner && !recorded_streams.count(stream)) {
        uses_of_freed_memory[owner].push_back({stream, number});
      }
    }
  }

  // Two streams may touch the same memory in any order only if both just read it.
  void note_use(const Launch& launch, bool writes, const std::string& operation) {
    if (bytes == 0) return;
    Lock lock(mutex);
    bool is_safe = !last_write || is_ordered_before(*last_write, launch.stream);
    if (writes) {
      for (auto [stream, number] : last_uses) {
        is_safe &= is_ordered_before({stream, number}, launch.stream);
      }
      last_write = launch;
    }
    last_uses[launch.stream] = launch.number;
    TORCH_CHECK(is_safe, "Race between streams: ", operation,
                " uses a tensor that another stream may still be using. Call wait_stream first.");
  }

 private:
  // A real allocator reuses a block only if its size fits. This one assumes the worst.
  void require_safe_reuse() {
    for (auto& use : std::exchange(uses_of_freed_memory[owner], {})) {
      TORCH_CHECK(is_ordered_before(use, owner),
                  "Race between streams: this allocation may get the memory of a freed tensor that "
                  "another stream is still using. Call record_stream on that tensor.");
    }
  }
};

inline void free_block(void* block) { delete static_cast<Block*>(block); }

inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.cast_context<Block>(&free_block);
}

// Declare memory of the host to be the device's from now on.
inline c10::DataPtr as_device_memory(const c10::Storage& on_host, c10::Device device) {
  return {on_host.data_ptr().get(), new Block(on_host, device), &free_block, with_index(device)};
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage on_host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true);
    return as_device_memory(on_host, c10::kCUDA);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    start_cuda();
    void* address = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    Lock lock(mutex);
    pinned_sizes[address] = bytes;
    pinned_usage.add(bytes);
    return {address, address, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* address) {
    Lock lock(mutex);
    pinned_usage.add(-pinned_sizes.extract(address).mapped());
    std::free(address);
  }
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* address) {
  Lock lock(mutex);
  return pinned_sizes.count(address);
}

}  // namespace simulated
