"""What planning knows of a model. Plain data: nothing here imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

ROLES = ("embedding", "head", "norm", "bias", "matrix")


class Block(NamedTuple):
    """One numbered block of a stack."""

    stack: str
    """The stack's dotted path; empty when the model itself is the stack."""
    number: int
    """Its position in the stack. That is the number in its name, unless layers that are no blocks come first."""
    path: str


class ParamInfo(NamedTuple):
    """One parameter, however many names it has."""

    names: tuple[str, ...]
    """Its names in model order, without wrappers' segments. A tied parameter has several."""
    shape: tuple[int, ...]
    """The unsharded shape."""
    dtype: str
    """As torch spells it, without the prefix: `float32`."""
    requires_grad: bool
    differentiable: bool
    """False for integer weights, which can never require a gradient."""
    module_types: frozenset[str]
    """Class names of the modules that own it, and of their bases."""
    roles: frozenset[str]
    possible_roles: frozenset[str]
    """Roles that it may have but that the model's structure does not settle. Mostly empty."""
    blocks: tuple[Block, ...]
    """The blocks it lies in: none outside a stack, several when blocks share it."""
    use_order: int = 0
    """How early the forward pass first uses it: lower is upstream. A block's parameters share one value."""

    @property
    def name(self) -> str:
        return self.names[0]


class MovingNorm(NamedTuple):
    """A norm that updates running statistics in training mode."""

    path: str
    class_name: str
    params: tuple[int, ...]


@dataclass(frozen=True)
class Inventory:
    params: tuple[ParamInfo, ...]
    """In the order of `model.parameters()`."""
    stacks: Mapping[str, int]
    """Each block stack's path and length, in model order."""
    moving_norms: tuple[MovingNorm, ...] = ()
    outside_adapters: frozenset[int] = frozenset()
    """The parameters of a PEFT model that its adapter file does not hold."""
    lazy_ndims: Mapping[int, int | None] = field(default_factory=dict)
    """How many dimensions each lazy parameter will have, where its module tells."""

    def ndims(self) -> list[int]:
        return [self.lazy_ndims.get(at) or len(info.shape) for at, info in enumerate(self.params)]

    def feeders(self, stack: str) -> set[int]:
        """The indices of the parameters outside `stack` that feed it. A tied head counts as its embedding."""
        inside = {at for at, info in enumerate(self.params) for block in info.blocks if block.stack == stack}
        # A tie with something upstream may have lowered a block's value, so only the highest is safe.
        end = max(self.params[at].use_order for at in inside)
        return {at for at, info in enumerate(self.params) if info.use_order < end} - inside
