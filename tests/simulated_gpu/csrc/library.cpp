// Registers the simulator with torch, and offers torch.ops.simulated_gpu to its Python half.
#include <torch/library.h>

#include "backend.h"
#include "kernels.h"

// These two are looked up once, so this library is loaded before torch. Their priority is above
// that of a CUDA build's own.
namespace at {
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED,
                                 simulated::Hooks)
}
namespace c10d {
C10_REGISTER_TYPED_CLASS_WITH_PRIORITY(TimerRegistry, c10::kCUDA, c10::REGISTRY_PREFERRED,
                                       simulated::ReducerTimer)
}

namespace simulated {

const Names kViews = {
    "aten::view", "aten::as_strided", "aten::_reshape_alias", "aten::unfold", "aten::view_as_real",
    "aten::view_as_complex", "aten::resize_", "aten::set_", "aten::is_set_to"};

// These have no CPU kernel of their own. Their generic one would choose a kernel by the device.
const Names kGenericOperators = {"aten::convolution", "aten::convolution_backward"};

torch::Library& library_for(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void register_kernels() {
  using torch::CppFunction;
  auto& aten = library_for("aten", DispatchKey::CUDA);
  auto& c10d = library_for("c10d", DispatchKey::BackendSelect);
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    auto full_name = c10::toString(name);
    bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) ||
                      op->hasKernelForDispatchKey(DispatchKey::CUDA) ||
                      kGenericOperators.count(full_name);
    if (has_kernel && name.name.starts_with("c10d::")) {
      c10d.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&collective>());
    } else if (has_kernel && kViews.count(name.name)) {
      aten.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&view_kernel>());
    } else if (has_kernel && name.name.starts_with("aten::")) {
      aten.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&kernel>());
    }
  }
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("copy_", TORCH_FN(copy_));
  aten.impl("record_stream", [](Tensor& tensor, Stream stream) {
    DeviceGuard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  });
}

// This is called once torch has been imported, so that it replaces what a CUDA build registers.
void install() {
  keep_the_lock_usable_after_a_fork();
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new DeviceGuard);
  c10::SetAllocator(c10::kCUDA, &device_allocator, /*priority=*/1);
  torch::profiler::impl::registerCUDAMethods(new ProfilerEvents);
  register_kernels();
}

// FSDP frees and refills its gathered weights in this way.
void resize_storage(c10::Storage storage, int64_t bytes) {
  c10::DeviceGuard on_its_device(storage.device());
  auto memory = device_allocator.allocate(bytes);
  std::memset(memory.get(), 0xff, bytes);
  std::memcpy(memory.get(), storage.data(), std::min<size_t>(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

// A negative device stands for pinned memory.
Usage& usage_of(int64_t device) { return device < 0 ? pinned_usage : device_usage[device]; }

std::vector<int64_t> block_sizes() {
  Lock lock(mutex);
  std::vector<int64_t> sizes;
  for (auto* block : live_blocks) sizes.push_back(block->bytes);
  return sizes;
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("install", install);
  library.def("start", start_cuda);
  library.def("is_in_bad_fork", is_in_bad_fork);
  library.def("device_count", []() -> int64_t { return visible_device_count(); });
  library.def("exchange_device", [](int64_t index) -> int64_t { return exchange_device(index); });
  library.def("open_context", [](int64_t device) { open_context(device); });
  library.def("has_context", [](int64_t device) -> bool { return has_context[device]; });
  library.def("default_generator", [](int64_t device) { return default_generator(device); });
  library.def("synchronize", [] { wait_for_device(current_device); });
  library.def("sync_debug_mode", []() -> int64_t { return sync_debug_mode; });
  library.def("set_sync_debug_mode", [](int64_t mode) { sync_debug_mode = mode; });
  library.def("resize_storage", resize_storage);
  library.def("block_sizes", block_sizes);
  library.def("total_bytes", [] { return kDeviceBytes; });
  library.def("used_bytes", [](int64_t device) { return usage_of(device).current; });
  library.def("peak_bytes", [](int64_t device) { return usage_of(device).peak; });
  library.def("reset_peak", [](int64_t device) { usage_of(device).peak = usage_of(device).current; });
  library.def("set_limit", [](int64_t device, int64_t bytes) { usage_of(device).limit = bytes; });
}

}  // namespace simulated
