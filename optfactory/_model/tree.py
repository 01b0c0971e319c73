"""One walk over a model, which lists its parameters and describes each kind of module once.

Modules of one class with the same names and shapes inside share a `Part`. A model of 60 blocks with
256 experts each has a few dozen parts, so what is worked out for a part costs next to nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import UninitializedParameter

from optfactory._model.wrappers import WRAPPED_NAMES, class_names, wraps
from optfactory._torch_private import Convolution, NormWithStatistics, fsdp1_shapes, members

Shape = tuple[int, ...]

# PEFT keeps the layer that it adapts, or that it trains a copy of, under one of these names.
_ADAPTED = frozenset({"base_layer", "original_module"})


class Slot(NamedTuple):
    """A parameter as its owner holds it."""

    offset: int
    """Its position among all the parameters of the owner and its descendants."""
    name: str
    shape: Shape
    module_types: frozenset[str]


class Child(NamedTuple):
    offset: int
    """The position of its first parameter among those of its parent."""
    name: str
    part: Part


@dataclass(frozen=True, eq=False)
class Part:
    """A kind of module that has parameters."""

    module: nn.Module
    """The first module of this kind."""
    slots: tuple[Slot, ...]
    """Its own parameters, with those in its parameter lists and parametrizations."""
    children: tuple[Child, ...]
    size: int
    """How many parameters it and its descendants hold. A tied one counts once for each name."""

    @property
    def member_names(self) -> list[str]:
        """The names of all its parameters and submodules, those that hold nothing included."""
        return [name for table in members(self.module) for name in table.keys()]  # noqa: SIM118 (TorchScript)

    @cached_property
    def base(self) -> Part:
        """The layer that this one adapts, or else itself."""
        return next((child.part.base for child in self.children if child.name in _ADAPTED), self)

    @property
    def is_layer(self) -> bool:
        """Whether it is a single layer, adapters aside, and not made of several."""
        return not self.base.children


class Tree:
    """Every name of every parameter in model order, and the parts that hold them."""

    def __init__(self, model: nn.Module) -> None:
        self.names: list[str] = []
        self.params: list[nn.Parameter] = []
        self.lazy_ndims: dict[int, int | None] = {}
        self._parts: dict[object, Part] = {}
        self._unsharded: dict[int, Shape] = {}
        self._ancestors: set[int] = set()
        self.root = self._walk(model, "") or Part(model, (), (), 0)

    @property
    def parts(self) -> Iterable[Part]:
        return self._parts.values()

    def _walk(self, module: nn.Module, prefix: str) -> Part | None:
        params, modules = members(module)
        if modules and not WRAPPED_NAMES.isdisjoint(modules.keys()):
            module, params, modules = self._unwrap(module)
        own, children = [], []
        for name, param in params.items():
            if param is not None:
                self.names.append(prefix + name)
                self.params.append(param)
                own.append((name, self._shape(module, name, param)))
        if modules:
            self._ancestors.add(id(module))
            for name, child in modules.items():
                if child is not None and id(child) not in self._ancestors:
                    part = self._walk(child, f"{prefix}{name}.")
                    if part:
                        children.append((name, part))
            self._ancestors.discard(id(module))
        if not own and not children:
            return None
        kind = (type(module), len(modules), *own, *children)
        return self._parts.get(kind) or self._parts.setdefault(kind, _describe(module, own, children))

    def _unwrap(
        self, module: nn.Module
    ) -> tuple[nn.Module, dict[str, nn.Parameter | None], dict[str, nn.Module | None]]:
        """The module inside any wrappers, and its members together with any that were set on them."""
        params, children = members(module)
        modules = dict(children)
        inner = next((modules.pop(name) for name in children if wraps(module, name)), None)
        if inner is None:
            return module, params, modules
        self._unsharded.update(fsdp1_shapes(module))
        inner, inner_params, inner_modules = self._unwrap(inner)
        return inner, params | inner_params, inner_modules | modules

    def _shape(self, module: nn.Module, name: str, param: nn.Parameter) -> Shape:
        if self._unsharded and id(param) in self._unsharded:
            return self._unsharded[id(param)]
        if not issubclass(type(param), UninitializedParameter):
            return getattr(param, "ds_shape", param.shape)  # DeepSpeed's ZeRO-3 leaves the tensor empty.
        self.lazy_ndims[id(param)] = _lazy_ndim(module, name)
        return (0,)


def _lazy_ndim(module: nn.Module, name: str) -> int | None:
    """A lazy parameter has no sizes yet, but torch's own layers tell how many it will have."""
    if name == "weight" and isinstance(module, nn.Linear | Convolution):
        return 2 + len(getattr(module, "kernel_size", ()))
    return 1 if name == "bias" or isinstance(module, NormWithStatistics) else None


def _describe(module: nn.Module, own: list[tuple[str, Shape]], parts: list[tuple[str, Part]]) -> Part:
    types = class_names(module)
    slots = [Slot(offset, name, tuple(shape), types) for offset, (name, shape) in enumerate(own)]
    children, offset = [], len(slots)
    for name, part in parts:
        if _only_holds(name, part):
            slots += [
                Slot(offset + slot.offset, f"{name}.{slot.name}", slot.shape, types | slot.module_types)
                for slot in _all_slots(part)
            ]
        else:
            children.append(Child(offset, name, part))
        offset += part.size
    return Part(module, tuple(slots), tuple(children), offset)


def _only_holds(name: str, part: Part) -> bool:
    """Whether a submodule is just a place where its parent keeps parameters."""
    return name == "parametrizations" or isinstance(part.module, nn.ParameterList | nn.ParameterDict)


def _all_slots(part: Part) -> list[Slot]:
    return list(part.slots) + [
        slot._replace(offset=child.offset + slot.offset, name=f"{child.name}.{slot.name}")
        for child in part.children
        for slot in _all_slots(child.part)
    ]
