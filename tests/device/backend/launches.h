// How many kernels CUDA launches for one call of an operator.
#pragma once

#include <ATen/core/ivalue.h>

#include "tensors.h"

using TensorLists = std::vector<std::vector<Tensor>>;

// The limits of one launch in ATen/native/cuda/MultiTensorApply.cuh. That of the tensors goes by the number of lists.
constexpr long MOST_TENSORS[] = {110, 64, 48, 36, 30};
constexpr long MOST_CHUNKS = 320, CHUNK_ELEMENTS = 65536;
constexpr long MOST_CAT_INPUTS = 64;

inline bool contains(const std::string& text, const char* part) { return text.find(part) != text.npos; }

inline bool is_foreach(const std::string& name) { return contains(name, "_foreach_") || contains(name, "_fused_"); }

inline bool has_same_order(const Tensor& one, const Tensor& other) {
  if (one.sizes() != other.sizes()) return true;  // A fused optimizer's counts of steps.
  for (int64_t dim = 0; dim < one.dim(); dim++)
    if (one.size(dim) > 1 && one.stride(dim) != other.stride(dim)) return false;
  return true;
}

// Otherwise a foreach operator goes through its tensors one by one.
inline bool takes_fast_path(const std::string& name, const TensorLists& lists, ArrayRef<IValue> arguments) {
  const Tensor& first = lists[0][0];
  for (size_t at = 0; at < lists[0].size(); at++) {
    const Tensor& tensor = lists[0][at];
    if (tensor.dtype() != first.dtype() || tensor.device() != first.device()) return false;
    for (const auto& list : lists)
      if (!list[at].is_non_overlapping_and_dense() || !has_same_order(tensor, list[at])) return false;
  }
  if (contains(name, "_foreach_"))
    for (const auto& factor : arguments)
      if (factor.isTensor() && is_fake(factor.toTensor()) && factor.toTensor().dtype() != first.dtype()) return false;
  return true;
}

inline long foreach_launches(const std::string& name, const TensorLists& lists, ArrayRef<IValue> arguments) {
  if (!takes_fast_path(name, lists, arguments)) return lists[0].size();
  long most_tensors = MOST_TENSORS[std::min<size_t>(lists.size(), 5) - 1];
  long launches = 0, tensors = 0, chunks = 0;
  for (const Tensor& tensor : lists[0]) {
    tensors++;
    for (long left = (tensor.numel() + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS; left; left--) {
      if (++chunks == MOST_CHUNKS || (left == 1 && tensors == most_tensors)) {
        launches++;
        chunks = 0;
        tensors = left > 1;  // The next launch goes on with this tensor.
      }
    }
  }
  long to_finish_norms = contains(name, "norm") ? 2 : 0;
  return launches + (chunks > 0) + to_finish_norms;
}

inline long launches_of(const std::string& name, ArrayRef<IValue> arguments) {
  TensorLists lists;
  for (const auto& argument : arguments)
    if (argument.isTensorList() && !argument.toListRef().empty()) lists.push_back(argument.toTensorVector());
  if (lists.empty()) return 1;
  if (is_foreach(name)) return foreach_launches(name, lists, arguments);
  return name == "aten::cat" ? (lists[0].size() + MOST_CAT_INPUTS - 1) / MOST_CAT_INPUTS : 1;
}
