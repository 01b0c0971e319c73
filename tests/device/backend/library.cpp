// Register the device with torch, and offer the calls that __init__.py makes through ctypes.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "operators.h"

REGISTER_ALLOCATOR(FAKE, &fake_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, FakeGuard);
static bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new FakeHooks), true);

static void ignore_stream(Tensor&, Stream) {}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", fake_empty);
  library.impl("empty_strided", fake_empty_strided);
  library.impl("resize_", fake_resize);
  library.impl("_copy_from", fake_copy);
  library.impl("_local_scalar_dense", fake_item);
  library.impl("record_stream", ignore_stream);
  library.impl("set_.source_Storage_storage_offset", fake_set_storage);

  // These touch no data, so torch's own serve any device.
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY(fake_device, library) { library.def("on_host(Tensor tensor) -> Tensor", on_host); }

extern "C" {

// The two libraries are never deleted, since that would take their operators away again.
void take_over_operator(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

void take_over_collective(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "c10d", DispatchKey::BackendSelect, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}

int get_index() { return current_index; }
void set_index(int index) { current_index = index; }
void set_index_of_rank(int index) { index_of_rank = index; }
void count_one(const char* what) { count(what); }

const char* take_count_lines() {
  static std::string lines;
  lines = take_counts();
  return lines.c_str();
}

long get_bytes_in_use() { return bytes_in_use; }

// The peak since the last call.
long take_peak_bytes() { return std::exchange(peak_bytes, bytes_in_use); }
}
