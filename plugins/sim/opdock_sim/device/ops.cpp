// torch's own ops. Each runs its CPU kernel, on CPU tensors that alias the device's memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <cstring>
#include <set>

#include "sim.h"

namespace opdock_sim {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Names = std::set<std::string>;

// Ops that a GPU lets take CPU tensors. It copies them over first, and so waits.
const Names kCopyFromHost = {"aten::index", "aten::_index_put_impl_", "aten::_ctc_loss", "aten::_ctc_loss_backward"};
// Ops whose generic form would not reach the CPU's kernel, or would not set `last_number`.
const Names kByName = {"aten::convolution", "aten::convolution_backward", "aten::copy_", "aten::scalar_tensor"};
// Ops that are written below, or in _ops.py.
const Names kOwn = {"aten::empty", "aten::empty_strided", "aten::native_dropout"};
// Ops with one of these in their name may use only part of their first argument.
const char* const kSelecting[] = {"index", "scatter", "gather", "embedding", "masked", "::put", "::take"};

std::set<c10::ScalarType> left_out;

// In `x[mask] = 1`, torch keeps the number on the host for CUDA, but makes this tensor of it for any other device.
thread_local std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> last_number;

bool is_host_number(const Tensor& value) {
  // The backward pass fills with a zero from that tensor's device, so it is taken for a host scalar.
  if (value.is_cpu() || torch::autograd::get_current_graph_task_id() >= 0) return value.numel() == 1;
  return last_number && last_number->lock() == value.getIntrusivePtr();
}

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(!left_out.count(dtype), "this simulated device has no ", dtype,
                   " tensors, since OPDOCK_SIM leaves them out. Use another dtype.");
}

void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

template <class... Arguments>
Tensor laid_out_as(const Tensor& like, Arguments&&... storage_and_keys) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::forward<Arguments>(storage_and_keys)..., like.dtype());
  copy_layout(like, tensor);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

bool is_index(const IValue& value) { return value.isTensor() && value.toTensor().defined(); }

bool is_mask(const IValue& value) {
  return is_index(value) && (value.toTensor().scalar_type() == at::kBool || value.toTensor().scalar_type() == at::kByte);
}

size_t count(const IValue& list, bool (*test)(const IValue&)) {
  return std::count_if(list.toListRef().begin(), list.toListRef().end(), test);
}

// The bytes that an op surely uses. A view with gaps may lie between another's elements, so only its first counts.
Use use_of(const Tensor& tensor, bool is_write, bool is_partial = false) {
  const char* begin = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  if (!tensor.is_non_overlapping_and_dense()) return {begin, begin + (is_partial ? 0 : tensor.itemsize()), is_write};
  return {begin, begin + tensor.numel() * tensor.itemsize(), is_write, is_partial};
}

// Applies `change` to a value, or to each item of a list of tensors.
template <class Change>
IValue mapped(const IValue& value, const Change& change) {
  if (!value.isTensorList() && !value.isOptionalTensorList()) return change(value);
  c10::impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) items.push_back(change(item));
  return items;
}

// One call of one op: takes its arguments to the host, and brings its results back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), schema_(op.schema()), stack_(stack), arguments_(&*(stack.end() - schema_.arguments().size())) {}

  void run() {
    for (size_t i = 0; i < schema_.arguments().size(); ++i) find_device(arguments_[i]);
    if (!device_) device_.emplace(kSim, current_device());
    if (waits()) wait();
    if (is_copy()) begin_copy();
    for (size_t i = 0; i < schema_.arguments().size(); ++i)
      arguments_[i] = mapped(arguments_[i], [&](const IValue& each) { return to_host(each, schema_.arguments()[i]); });
    note_arguments();
    {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    write_back();
    for (auto result = stack_.end() - schema_.returns().size(); result != stack_.end(); ++result)
      *result = mapped(*result, [&](const IValue& each) { return to_device(each); });
    if (is_copy()) end_copy();
    if (has_waited_) host_waits(work_so_far(stream()));
    if (schema_.name() == "aten::scalar_tensor") last_number.emplace(stack_.back().toTensor().getIntrusivePtr());
  }

 private:
  struct Alias {
    Tensor device, host;
    bool is_written;
    bool is_read = false;  // a view's base is not
  };

  bool is_copy() const { return schema_.name() == "aten::copy_"; }

  StreamKey stream() const { return current_stream_of(device_->index()); }

  void wait() {
    note_wait(schema_.name());
    has_waited_ = true;
  }

  // As in CUDA, a copy between devices runs on the source's stream, and holds up the target's too.
  void begin_copy() {
    const Tensor &to = arguments_[0].toTensor(), &from = arguments_[1].toTensor();
    if (to.device().type() == kSim && from.device().type() == kSim && to.device() != from.device()) {
      device_ = from.device();
      peer_ = current_stream_of(to.device().index());
      stream_waits(stream(), work_so_far(*peer_));
    }
    if (to.is_cpu() == from.is_cpu() || to.numel() == 0) return;
    // Other host memory is copied through a temporary, by the host.
    const Tensor& host = to.is_cpu() ? to : from;
    if (host.is_non_overlapping_and_dense()) on_host_ = use_of(host, to.is_cpu());
    else has_waited_ |= to.is_cpu();
  }

  void end_copy() const {
    if (peer_) stream_waits(*peer_, work_so_far(stream()));
    if (on_host_ && !has_waited_) note_copy_in_flight(stream(), *on_host_);
  }

  void note(const Use& use) const {
    if (use.begin != use.end) note_use(stream(), use, schema_.name());
  }

  void note_arguments() const {
    if (op_.hasTag(at::Tag::inplace_view) || schema_.name() == "aten::is_set_to") return;
    bool is_partial = false;
    for (const char* word : kSelecting) is_partial |= std::strstr(schema_.name().c_str(), word) != nullptr;
    for (const Alias& alias : aliases_) {
      if (!alias.device.is_cpu() && (alias.is_read || alias.is_written) && alias.device.numel())
        note(use_of(alias.device, alias.is_written, is_partial));
      is_partial = false;
    }
    if (on_host_) note(*on_host_);
  }

  void find_device(const IValue& value) {
    if (value.isList())
      for (const IValue& item : value.toListRef()) find_device(item);
    std::optional<c10::Device> own;
    if (value.isTensor() && value.toTensor().defined()) own = value.toTensor().device();
    if (value.isDevice()) own = value.toDevice();
    if (!device_ && own && own->type() == kSim) device_.emplace(kSim, index_of(*own));
  }

  bool waits() const {
    if (is_copy()) {
      const Tensor &to = arguments_[0].toTensor(), &from = arguments_[1].toTensor();
      if (to.is_cpu() == from.is_cpu() || to.numel() == 0) return false;
      return !arguments_[2].toBool() || (to.is_cpu() && !is_pinned(to.const_data_ptr()));
    }
    // Indexing has to count a mask's elements, except to fill those of a lone mask with a number from the host.
    if (schema_.name() == "aten::index") return count(arguments_[1], is_mask);
    if (schema_.name() == "aten::_index_put_impl_") {
      const bool accumulates = arguments_[3].toBool();
      const bool is_fill = count(arguments_[1], is_index) == 1 && is_host_number(arguments_[2].toTensor()) && !accumulates;
      return count(arguments_[1], is_mask) && !is_fill;
    }
    if (schema_.name() == "aten::repeat_interleave") return arguments_[1].isNone();  // output_size
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  void check_device(c10::Device own, bool is_number, const c10::Argument& argument) {
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    if (own == *device_ || is_copy() || (own.is_cpu() && is_number && !is_written)) return;
    TORCH_CHECK(own.is_cpu() && argument.name() != "self" && kCopyFromHost.count(schema_.name()),
                "Expected all tensors to be on the same device, but found at least two devices, ", *device_, " and ",
                own, "! (argument ", argument.name(), " of ", schema_.name(), ")");
    wait();
  }

  IValue to_host(const IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) return c10::Device(c10::DeviceType::CPU);
    if (argument.name() == "generator") return host_generator(value.toOptional<at::Generator>(), device_->index());
    if (value.isStorage()) {
      check_device(value.toStorage().device(), false, argument);
      return host_storage(value.toStorage());
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_read = !argument.alias_info();
    check_device(tensor.device(), tensor.dim() == 0, argument);
    for (Alias& alias : aliases_)
      if (alias.device.is_same(tensor)) return alias.is_written |= is_written, alias.is_read |= is_read, alias.host;
    if (tensor.device().type() != kSim) return aliases_.push_back({tensor, tensor, false}), tensor;
    check_dtype(tensor.scalar_type());
    const Tensor host = laid_out_as(tensor, host_storage(tensor.storage()), c10::DispatchKeySet(DispatchKey::CPU));
    aliases_.push_back({tensor, host, is_written, is_read});
    return host;
  }

  // One alias for each storage, so that the CPU kernel sees which arguments overlap.
  c10::Storage host_storage(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(storage.mutable_data(), c10::Device(c10::DeviceType::CPU));
    storages_.emplace_back(storage, c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed),
                                                 c10::GetAllocator(c10::DeviceType::CPU), storage.resizable()));
    return storages_.back().second;
  }

  c10::DataPtr copy_of(const c10::Storage& host, c10::DeviceIndex device) const {
    c10::DataPtr data = allocate(host.nbytes(), device);
    note({static_cast<char*>(data.get()), static_cast<char*>(data.get()) + host.nbytes(), true});
    if (host.nbytes()) std::memcpy(data.get(), host.data(), host.nbytes());
    return data;
  }

  c10::Storage device_storage(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    storages_.emplace_back(c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                                        copy_of(storage, device_->index()), device_allocator(), true),
                           storage);
    return storages_.back().first;
  }

  // The kernel may have resized an argument, or given it another storage.
  void write_back() {
    for (const auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(copy_of(host, device.device().index()));
      device.set_nbytes(host.nbytes());
    }
    for (const auto& [device, host, is_written, is_read] : aliases_) {
      if (!is_written) continue;
      if (c10::Storage storage = device_storage(host.storage()); !storage.is_alias_of(device.storage()))
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset())
        copy_layout(host, device);
    }
  }

  IValue to_device(const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    Tensor tensor = value.toTensor();
    for (const Alias& alias : aliases_)
      if (alias.host.is_same(tensor)) return alias.device;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
                                "the simulated device has only dense tensors, so it cannot run ", schema_.name());
    check_dtype(tensor.scalar_type());
    if (tensor._is_zerotensor()) tensor = tensor.clone();
    // A view takes its base's keys, so inference mode does not make it an inference tensor.
    for (const Alias& alias : aliases_)
      if (alias.host.is_alias_of(tensor))
        return laid_out_as(tensor, c10::TensorImpl::VIEW, c10::Storage(alias.device.storage()), alias.device.key_set());
    return laid_out_as(tensor, device_storage(tensor.storage()), c10::DispatchKeySet(DispatchKey::PrivateUse1));
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  IValue* arguments_;
  std::optional<c10::Device> device_;
  bool has_waited_ = false;
  std::optional<StreamKey> peer_;  // of a copy between devices
  std::optional<Use> on_host_;     // of a copy to or from the host
  std::vector<Alias> aliases_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // on the device, and on the host
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

// New memory reads as NaN, or as -1, so that code which expects zeros fails here too.
template <class Make>
Tensor uninitialised(std::optional<at::ScalarType> dtype, std::optional<at::Device> device,
                     std::optional<bool> pin_memory, const Make& make) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  check_dtype(c10::dtype_or_default(dtype));
  const c10::DeviceGuard guard(c10::Device(kSim, index_of(device.value_or(kSim))));
  Tensor tensor = make(c10::DispatchKeySet(DispatchKey::PrivateUse1), c10::dtype_or_default(dtype));
  if (tensor.storage().nbytes()) std::memset(tensor.storage().mutable_data(), 0xff, tensor.storage().nbytes());
  return tensor;
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return uninitialised(dtype, device, pin_memory, [&](c10::DispatchKeySet keys, at::ScalarType type) {
    return at::detail::empty_generic(size, device_allocator(), keys, type, format);
  });
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pin_memory) {
  return uninitialised(dtype, device, pin_memory, [&](c10::DispatchKeySet keys, at::ScalarType type) {
    return at::detail::empty_strided_generic(size, stride, device_allocator(), keys, type);
  });
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  note_record_stream(static_cast<const char*>(tensor.storage().data()), key_of(stream));
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

}  // namespace

// Only torch's ops get the CPU's kernels. A library's op with no kernel for a GPU must fail here too.
void start_ops() {
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("record_stream", record_stream);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || kOwn.count(name.name)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || kByName.count(name.name))
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
}

SIM_EXPORT void sim_leave_out(const c10::TensorImpl* sample) { left_out.insert(c10::typeMetaToScalarType(sample->dtype())); }

}  // namespace opdock_sim
