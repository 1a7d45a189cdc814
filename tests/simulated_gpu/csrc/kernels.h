// CUDA's kernels and collectives: the CPU's, run on views of the same memory, under CUDA's rules.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "generators.h"
#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Names = std::set<std::string>;

// The host needs their result, or must know the size of their output.
inline const Names kOperatorsThatWait = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
    "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
    "aten::bincount", "aten::repeat_interleave"};

// The common ones among those that the docs of torch.use_deterministic_algorithms list as raising.
inline const Names kOperatorsWithoutDeterministicKernel = {
    "aten::_adaptive_avg_pool2d_backward", "aten::_adaptive_avg_pool3d_backward",
    "aten::adaptive_max_pool2d_backward", "aten::avg_pool3d_backward",
    "aten::grid_sampler_2d_backward", "aten::nll_loss2d_forward", "aten::_ctc_loss_backward"};

// A tensor with the shape, strides and type of `like`, in other storage.
inline Tensor view_of(c10::Storage storage, const Tensor& like) {
  auto key = storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA;
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, like.dtype());
  auto* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  return view;
}

inline Block& block_of(const Tensor& tensor) {
  auto* block = block_of(tensor.storage().data_ptr());
  TORCH_CHECK(block && (block->bytes > 0 || tensor.numel() == 0),
              "CUDA error: an illegal memory access (the tensor's storage has been freed)");
  return *block;
}

inline Tensor host_view(const Tensor& tensor) {
  return tensor.is_cuda() ? view_of(block_of(tensor).on_host, tensor) : tensor;
}

// Apply a function to each tensor of an argument, which may be a list of lists.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t n = 0; n < list.size(); n++) list.set(n, map_tensors(list.get(n), function));
  return list;
}

// A GPU's results do not follow the number of the host's threads, as those of CPU kernels do.
struct OnOneThread {
  int before = at::get_num_threads();
  OnOneThread() { if (before > 1) at::set_num_threads(1); }
  ~OnOneThread() { if (before > 1) at::set_num_threads(before); }
};

// One call of an operator, whose arguments and then results are on top of the stack.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op_(op), schema_(op.schema()), stack_(stack), first_(stack->size() - arity()) {}

  size_t arity() const { return schema_.arguments().size(); }
  IValue& argument(size_t number) { return (*stack_)[first_ + number]; }

  std::vector<Tensor> tensors_of(size_t number) {
    std::vector<Tensor> found;
    map_tensors(argument(number), [&](const Tensor& tensor) { return found.emplace_back(tensor); });
    return found;
  }

  // The GPU that the call is for: that of its first CUDA tensor, or else its `device` argument.
  std::optional<c10::Device> device() {
    std::optional<c10::Device> named;
    for (size_t n = 0; n < arity(); n++) {
      for (auto& tensor : tensors_of(n)) {
        if (tensor.is_cuda()) return tensor.device();
      }
      if (argument(n).isDevice()) named = with_index(argument(n).toDevice());
    }
    return named;
  }

  // A CPU tensor may take part only as a number that is read, or as an index.
  void require_one_device(c10::Device device) {
    for (size_t n = 0; n < arity(); n++) {
      for (auto& tensor : tensors_of(n)) {
        bool may_be_on_host = (tensor.dim() == 0 && !is_written(n)) || is_index(n);
        TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, ", device, " and ", tensor.device(), ", in ", schema_.name());
      }
    }
  }

  bool makes_the_host_wait() {
    if (is_index(1)) {
      for (auto& index : tensors_of(1)) {
        if (index.is_cpu() || index.scalar_type() == c10::kBool) return true;
      }
    }
    return kOperatorsThatWait.count(schema_.name());
  }

  // Take the generator out of the arguments, since a CPU kernel would refuse it.
  at::Generator take_generator(c10::Device device) {
    for (size_t n = 0; n < arity(); n++) {
      if (argument(n).isGenerator()) {
        auto generator = std::exchange(argument(n), IValue()).toGenerator();
        TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator "
                    "but found '", generator.device().type(), "'");
        return generator;
      }
    }
    return default_generator(device.index());
  }

  // Run the operator's kernel for `key` on views of the arguments on the host.
  void run_on_host(c10::Device device, DispatchKey key, bool writes_first_argument = false) {
    auto launch = launch_on(device);
    for (size_t n = 0; n < arity(); n++) {
      bool writes = is_written(n) || (writes_first_argument && n == 0);
      if (argument(n).isDevice()) argument(n) = c10::Device(c10::kCPU);
      argument(n) = map_tensors(argument(n), [&](const Tensor& tensor) {
        if (tensor.is_cuda()) block_of(tensor).note_use(launch, writes, schema_.name());
        return lend_to_host(tensor);
      });
    }
    op_.redispatchBoxed(c10::DispatchKeySet(key), stack_);
    for (auto& [tensor, view] : lent_) follow_resizing(tensor, view, launch);
    for (size_t n = first_; n < stack_->size(); n++) {
      (*stack_)[n] = map_tensors((*stack_)[n], [&](auto& result) { return adopt(result, launch); });
    }
  }

 private:
  bool is_written(size_t number) const {
    auto* alias = schema_.arguments()[number].alias_info();
    return alias && alias->isWrite();
  }

  bool is_index(size_t number) const {
    auto& name = schema_.name();
    return number == 1 && (name == "aten::index" || name == "aten::_index_put_impl_");
  }

  Tensor lend_to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    // Kernels ask whether two arguments are the same tensor. Long lists are left out for speed.
    for (size_t n = 0; n < std::min<size_t>(lent_.size(), 8); n++) {
      if (lent_[n].first.is_same(tensor)) return lent_[n].second;
    }
    return lent_.emplace_back(tensor, host_view(tensor)).second;
  }

  // A kernel may have resized its `out` argument.
  static void follow_resizing(const Tensor& tensor, const Tensor& view, const Launch& launch) {
    auto& storage = tensor.storage();
    if (storage.nbytes() != view.storage().nbytes()) {
      storage.set_data_ptr_noswap(as_device_memory(view.storage(), launch.stream.device()));
      storage.set_nbytes(view.storage().nbytes());
    }
    if (tensor.sizes() != view.sizes() || tensor.strides() != view.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(),
                                                          view.storage_offset());
    }
  }

  // The CUDA tensor for a result: an argument, a view of one, or new memory of the device.
  Tensor adopt(const Tensor& result, const Launch& launch) {
    for (auto& [tensor, view] : lent_) {
      if (view.is_same(result)) return tensor;
    }
    for (auto& [tensor, view] : lent_) {
      if (view.is_alias_of(result)) return view_of(tensor.storage(), result);
    }
    auto memory = as_device_memory(result.storage(), launch.stream.device());
    block_of(memory)->note_use(launch, /*writes=*/true, schema_.name());
    c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                         std::move(memory), &device_allocator, /*resizable=*/true);
    return view_of(storage, result);
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack* stack_;
  size_t first_;
  std::vector<std::pair<Tensor, Tensor>> lent_;  // each CUDA argument, with its view on the host
};

inline void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call call(op, stack);
  auto& name = op.schema().name();
  auto device = call.device().value_or(with_index(c10::kCUDA));
  call.require_one_device(device);
  if (kOperatorsWithoutDeterministicKernel.count(name)) at::Context::alertNotDeterministic(name);
  bool waits = call.makes_the_host_wait();
  std::optional<DrawingFrom> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(call.take_generator(device));
  OnOneThread one_thread;
  call.run_on_host(device, DispatchKey::CPU);
  if (waits) wait_for_stream(current_stream(device), name);
}

// Views and resizing touch no values, and the CPU's kernels for them take any tensor.
inline void view_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard on_its_device(Call(op, stack).device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// This runs in front of torch's own kernel of each collective, which picks the process group's
// backend for the dispatch key. nccl.py makes the one for CUDA a second gloo.
inline void collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  Call call(op, stack);
  auto device = call.device();
  if (!device) return op.redispatchBoxed(keys.remove(DispatchKey::BackendSelect), stack);
  for (size_t n = 0; n < call.arity(); n++) {
    for (auto& tensor : call.tensors_of(n)) {
      TORCH_CHECK(tensor.device() == *device && tensor.is_non_overlapping_and_dense(),
                  "NCCL's tensors must be dense and on one GPU, in ", op.schema().name());
    }
  }
  call.run_on_host(*device, DispatchKey::CUDA, /*writes_first_argument=*/true);
}

inline void hide_until_the_host_waits(const Tensor& tensor, const Launch& launch) {
  auto* start = static_cast<char*>(tensor.data_ptr());
  Lock lock(mutex);
  copies_to_host.push_back({launch, tensor.storage(), start, std::string(start, tensor.nbytes())});
  std::memset(start, 0xff, tensor.nbytes());
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  // DDP copies a collective's result into its bucket, and here those two are the same memory.
  bool is_in_place = to.data_ptr() == from.data_ptr() && to.strides() == from.strides();
  if (to.numel() == 0 || is_in_place) return to;
  auto launch = launch_on(from.is_cuda() ? from.device() : to.device());
  if (from.is_cuda()) block_of(from).note_use(launch, /*writes=*/false, "a copy");
  // A copy between two GPUs orders both of their streams.
  auto arrival = to.is_cuda() ? launch_on(to.device()) : launch;
  if (to.is_cuda()) block_of(to).note_use(arrival, /*writes=*/true, "a copy");
  host_view(to).copy_(host_view(from));

  bool can_arrive_later = to.is_cuda() || (is_pinned(to.storage().data()) &&
                                           to.is_non_overlapping_and_dense());
  if (to.is_cuda() != from.is_cuda() && !(non_blocking && can_arrive_later)) {
    wait_for_stream(launch.stream, to.is_cuda() ? "a copy to the GPU" : "a copy to the host");
  } else if (to.is_cpu()) {
    hide_until_the_host_waits(to, launch);
  }
  return to;
}

inline Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type,
                    std::optional<c10::Layout>, std::optional<c10::Device> device,
                    std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on_that_device(device);
  return at::detail::empty_generic(size, &device_allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
                            std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on_that_device(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

}  // namespace simulated
