// Run any operator, or any collective, with the CPU's kernel on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "launches.h"

using torch::jit::Stack;

inline int index_of_rank = -1;

// The host needs the result of these, or its size.
inline const std::set<std::string> WAITING_OPERATORS{"aten::bincount", "aten::equal", "aten::masked_select",
                                                     "aten::nonzero", "aten::_unique2"};
inline const std::set<std::string> ON_ANY_DEVICES{"aten::_chunk_cat", "aten::_foreach_copy_", "aten::_foreach_norm"};

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  impl::GenericList mapped(value.toList().elementType());
  for (const IValue& element : value.toListRef()) mapped.push_back(map_tensors(element, function));
  return mapped;
}

// The device's tensors in one call, each with the CPU tensor that stands in for it.
struct StandIns {
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor add(const Tensor& tensor) { return pairs.emplace_back(tensor, on_host(tensor)).second; }

  optional<Tensor> original_of(const Tensor& stand_in) const {
    for (const auto& [original, twin] : pairs)
      if (twin.is_same(stand_in)) return original;
    return {};
  }

  // The CPU's kernel resizes an `out` argument of the wrong size.
  void follow_resizes() const {
    for (const auto& [original, twin] : pairs)
      if (original.sizes() != twin.sizes()) on_host(fake_resize(original, twin.sizes(), {})).copy_(twin);
  }
};

inline bool is_indexing(const std::string& name) { return contains(name, "::index") || contains(name, "_index_put"); }

// CUDA takes a CPU tensor as a scalar that is only read, as an index, and as the scalars of a foreach operator.
inline bool may_be_on_cpu(const std::string& name, const Argument& formal, const IValue& argument, const Tensor& tensor) {
  if (name == "aten::cat" || (formal.alias_info() && formal.alias_info()->isWrite())) return false;
  return tensor.dim() == 0 || (is_indexing(name) && argument.isList()) || (is_foreach(name) && argument.isTensor());
}

inline Tensor copied_to(optional<Device> device, const Tensor& result) {
  auto copy = fake_empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
  if (result.numel()) memcpy(copy.data_ptr(), result.const_data_ptr(), copy.storage().nbytes());
  return copy;
}

inline void run_operator(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const auto& name = op.schema().name();
  const auto& formals = op.schema().arguments();
  size_t base = stack->size() - formals.size();
  std::vector<IValue> arguments(stack->begin() + base, stack->end());

  StandIns stand_ins;
  optional<Device> device, other_device;
  for (size_t at = 0; at < formals.size(); at++) {
    if (arguments[at].isDevice()) {
      device = device.value_or(arguments[at].toDevice());
      (*stack)[base + at] = Device(kCPU);
      continue;
    }
    (*stack)[base + at] = map_tensors(arguments[at], [&](const Tensor& tensor) {
      if (!is_fake(tensor)) {
        if (!may_be_on_cpu(name, formals[at], arguments[at], tensor)) other_device = tensor.device();
        if (is_indexing(name) && tensor.dim()) count("sync from_host");
        return tensor;
      }
      if (device && *device != tensor.device()) other_device = device;
      if (is_indexing(name) && tensor.scalar_type() == kBool) count("sync mask");
      device = tensor.device();
      return stand_ins.add(tensor);
    });
  }
  TORCH_CHECK(!other_device || ON_ANY_DEVICES.count(name), "Expected all tensors to be on the same device, but ", name,
              " has some on ", *device, " and some on ", *other_device);

  auto short_name = name.substr(name.find("::") + 2);
  if (WAITING_OPERATORS.count(name)) count("sync " + short_name);
  count("launch " + short_name, launches_of(name, arguments));

  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  stand_ins.follow_resizes();
  for (size_t at = base; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& result) {
      auto original = stand_ins.original_of(result);
      return original ? *original : copied_to(device, result);
    });
}

// gloo does the work. As with NCCL, each rank must keep to a device of its own.
inline void run_collective(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const auto& name = op.schema().name();
  size_t base = stack->size() - op.schema().arguments().size();

  StandIns stand_ins;
  for (size_t at = base; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& tensor) {
      if (!is_fake(tensor)) return tensor;
      TORCH_CHECK(index_of_rank < 0 || tensor.device().index() == index_of_rank, "Duplicate GPU detected: the rank of fake:",
                  index_of_rank, " calls ", name, " on ", tensor.device());
      return stand_ins.add(tensor);
    });
  bool is_on_device = !stand_ins.pairs.empty();
  count((is_on_device ? "collective " : "cpu_collective ") + name.substr(name.find("::") + 2));

  op.redispatchBoxed(DispatchKeySet(is_on_device ? DispatchKey::PrivateUse1 : DispatchKey::CPU), stack);
  // A stream would hold the next kernel back until the result is there.
  if (is_on_device && stack->size() > base && stack->back().isObject())
    stack->back().toCustomClass<c10d::Work>()->wait();
  for (size_t at = base; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& result) {
      return stand_ins.original_of(result).value_or(result);
    });
}
