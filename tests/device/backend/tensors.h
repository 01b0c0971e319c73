// Make, resize, copy and read the device's tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "device.h"

using at::Tensor;
using std::optional;

inline bool is_fake(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == FAKE; }

// The same memory as a CPU tensor, which keeps it alive.
inline Tensor on_host(const Tensor& tensor) {
  if (!is_fake(tensor)) return tensor;
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* kept) { delete static_cast<Storage*>(kept); }, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), GetCPUAllocator(), true);
  auto twin = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return twin;
}

inline Tensor fake_empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                                 optional<Device> device, optional<bool>) {
  DeviceGuard guard(device.value_or(Device(FAKE, current_index)));
  return at::detail::empty_strided_generic(sizes, strides, &fake_allocator, DispatchKeySet(DispatchKey::PrivateUse1),
                                           dtype_or_default(dtype));
}

inline Tensor fake_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                         optional<bool>, optional<MemoryFormat> format) {
  DeviceGuard guard(device.value_or(Device(FAKE, current_index)));
  return at::detail::empty_generic(sizes, &fake_allocator, DispatchKeySet(DispatchKey::PrivateUse1),
                                   dtype_or_default(dtype), format);
}

inline const Tensor& fake_resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

inline Tensor& fake_set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

inline Tensor fake_copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!from.numel()) return to;
  if (is_fake(from) && is_fake(to)) {
    count("launch copy");
  } else if (non_blocking) {
    count("launch async_copy");
  } else {
    count(is_fake(from) ? "sync to_host" : "sync from_host");
  }
  on_host(to).copy_(on_host(from));
  return to;
}

inline Scalar fake_item(const Tensor& tensor) {
  count("sync item");
  return on_host(tensor).item();
}
