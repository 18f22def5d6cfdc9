// The part of a device that Python cannot supply: memory, tensor factories and views.
// The card's memory is host memory, so a tensor changes sides by being relabelled.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

const c10::Device kCard(c10::DeviceType::PrivateUse1, 0);
const c10::DispatchKeySet kCardKeys(c10::DispatchKey::PrivateUse1);
std::atomic<int64_t> in_use{0}, peak{0}, limit{INT64_MAX};

// Keeps host memory alive, and counts it while it belongs to the card.
struct Block {
  c10::Storage storage;
  int64_t counted;
  ~Block() { in_use -= counted; }
};

c10::DataPtr share(c10::Storage storage, c10::Device device) {
  int64_t bytes = device == kCard ? storage.nbytes() : 0;
  TORCH_CHECK(in_use + bytes <= limit || bytes == 0,
              "[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::", bytes);
  peak = std::max(peak.load(), in_use += bytes);
  void* data = storage.mutable_data();
  return {data, new Block{std::move(storage), bytes}, [](void* block) { delete static_cast<Block*>(block); }, device};
}

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return share(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()), kCard);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;

at::Tensor relabel(const at::Tensor& tensor) {
  bool to_card = tensor.is_cpu();
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       share(tensor.storage(), to_card ? kCard : c10::Device(c10::kCPU)),
                       to_card ? &allocator : nullptr, /*resizable=*/to_card);
  auto keys = to_card ? kCardKeys : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return twin;
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kCardKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kCardKeys, c10::dtype_or_default(dtype));
}

}  // namespace

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator)

TORCH_LIBRARY(simulated_gaudi, m) {
  m.def("relabel", relabel);
  m.def("memory", []() { return std::vector<int64_t>{in_use, peak}; });
  m.def("reset_peak", []() { peak = in_use.load(); });
  m.def("limit_memory", [](int64_t bytes) { limit = bytes; });
  m.def("unfold", [](const at::Tensor& tensor, int64_t dim, int64_t size, int64_t step) {
    return at::native::unfold(tensor, dim, size, step);
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", at::native::resize_);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
