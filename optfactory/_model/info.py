"""What planning knows of a model. Plain data: nothing here imports torch."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ROLES = ("embedding", "head", "task_head", "norm", "bias", "matrix", "no_decay", "expert", "router")


class Block(NamedTuple):
    """One numbered block of a stack."""

    stack: str
    """The stack's dotted path; empty when the model itself is the stack."""
    number: int
    """Its position in the stack. That is the number in its name, unless layers that are no blocks come first."""
    path: str


class Interleaving(NamedTuple):
    """How the parts of a fused projection, such as queries, keys and values, alternate along its outputs."""

    outputs: int
    parts: int
    repeats: int | None
    """How often each part comes, which is mostly the number of heads. None if the model does not show it."""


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
    embedding_names: tuple[str, ...] = ()
    """For a tied parameter, those of its names under which it is an embedding."""
    interleaving: Interleaving | None = None

    @property
    def name(self) -> str:
        return self.names[0]


class TrackingNorm(NamedTuple):
    """A norm with running statistics."""

    path: str
    class_name: str
    params: tuple[int, ...]
    """Its own. If it has none, those of the nearest module around it that has some."""
    will_move: bool
    """False if the user has seen to that already."""


class Chain(NamedTuple):
    """The model's real blocks, in the order of their use."""

    paths: tuple[str, ...] = ()
    places: tuple[int, ...] = ()
    """For each parameter: `2 * n + 1` inside block `n`, and `2 * n` if it comes just before that."""


@dataclass(frozen=True)
class Inventory:
    params: tuple[ParamInfo, ...]
    """In the order of `model.parameters()`."""
    stacks: Mapping[str, int]
    """Each block stack's path and length, in model order."""
    chain: Chain = field(default_factory=Chain)
    marks: Mapping[str, frozenset[int]] = field(default_factory=dict)
    """The parameters that the model's structure makes an `expert`, a `router` or a `task_head`, or marks as `no_decay`.

    Under `own_head` and `own_task_head` are those that would have the role if the model's child that holds them
    stood alone.
    """
    gaps: tuple[str, ...] = ()
    """Signs that this is only a part of a model."""
    norms: tuple[TrackingNorm, ...] = ()
    outside_adapters: frozenset[int] = frozenset()
    """The parameters of a PEFT model that its adapter file does not hold."""
    lazy_ndims: Mapping[int, int | None] = field(default_factory=dict)
    """How many dimensions each lazy parameter will have, where its module tells."""

    def ndims(self) -> list[int]:
        return [self.lazy_ndims.get(at) or len(info.shape) for at, info in enumerate(self.params)]

    def roles(self) -> dict[str, list[int]]:
        """Each role that some parameter has, with those parameters."""
        found: dict[str, list[int]] = {role: [] for role in sorted(ROLES)}
        exempt = self.marks.get("no_decay", frozenset())
        for at, info in enumerate(self.params):
            for role in info.roles:
                found[role].append(at)
            is_loose_vector = (
                not info.roles and not self.lazy_ndims.get(at) and sum(n != 1 for n in info.shape) <= 1
            )
            if is_loose_vector or at in exempt or not info.roles.isdisjoint(("norm", "bias")):
                found["no_decay"].append(at)
        found |= {role: sorted(self.marks.get(role, ())) for role in ("expert", "router", "task_head")}
        return {role: members for role, members in found.items() if members}

    def only(self, indices: Sequence[int]) -> Inventory:
        """The inventory of these parameters, in this order. Blocks keep their numbers."""
        params = tuple(self.params[at] for at in indices)
        stacks = {block.stack for info in params for block in info.blocks}
        new = {old: at for at, old in enumerate(indices)}

        def kept(members: Container[int]) -> frozenset[int]:
            return frozenset(at for at, old in enumerate(indices) if old in members)

        return Inventory(
            params,
            {path: length for path, length in self.stacks.items() if path in stacks},
            self.chain._replace(places=tuple(self.chain.places[at] for at in indices)),
            {role: kept(members) for role, members in self.marks.items()},
            self.gaps,
            tuple(
                n._replace(params=tuple(new[at] for at in n.params))
                for n in self.norms
                if new.keys() >= {*n.params}
            ),
            kept(self.outside_adapters),
            {new[old]: ndim for old, ndim in self.lazy_ndims.items() if old in new},
        )

    def feeders(self, stack: str) -> set[int]:
        """The indices of the parameters outside `stack` that feed it. A tied head counts as its embedding."""
        inside = {at for at, info in enumerate(self.params) for block in info.blocks if block.stack == stack}
        # A tie with something upstream may have lowered a block's value, so only the highest is safe.
        end = max(self.params[at].use_order for at in inside)
        return {at for at, info in enumerate(self.params) if info.use_order < end} - inside
