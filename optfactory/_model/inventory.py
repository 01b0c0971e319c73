"""Take a model's inventory. The model is only read: nothing is changed, and `forward` never runs."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from optfactory._model.ends import find_ends
from optfactory._model.flow import trace
from optfactory._model.info import Inventory, ParamInfo
from optfactory._model.roles import RoleGuess, infer_roles
from optfactory._model.stacks import find_stacks
from optfactory._model.traits import moving_norms, outside_adapters
from optfactory._model.tree import Part, Shape, Slot, Tree


class _Facts(NamedTuple):
    """What parameters in the same slot of the same kind of module have in common."""

    shape: Shape
    module_types: frozenset[str]
    roles: frozenset[str]
    possible_roles: frozenset[str]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter under each of its names, without wrappers' segments."""
    tree = Tree(model)
    return dict(zip(tree.names, tree.params, strict=True))


def take_inventory(model: nn.Module) -> tuple[Inventory, list[nn.Parameter]]:
    """The facts about each parameter and, in the same order, the parameters."""
    tree = Tree(model)
    stacks = find_stacks(tree.root)
    sites = trace(tree.root, stacks)
    ends = find_ends(tree, sites)
    known: dict[tuple[Part, RoleGuess], list[_Facts]] = {}
    infos: dict[int, ParamInfo] = {}
    params = []
    for use_order, site in sorted(enumerate(sites), key=lambda numbered: numbered[1].start):
        end, blocks = ends.get(site, RoleGuess()), (site.block,) if site.block else ()
        facts = [_facts(site.part, site.slot, end)] if site.slot else _all_facts(site.part, end, known)
        for at, (shape, types, roles, possible) in enumerate(facts, site.start):
            param = tree.params[at]
            dtype, differentiable = _describe(param.dtype)
            info = ParamInfo(
                (tree.names[at],),
                shape,
                dtype,
                param.requires_grad,
                differentiable,
                types,
                roles,
                possible,
                blocks,
                use_order,
            )
            first = infos.setdefault(id(param), info)
            if first is info:
                params.append(param)
            else:
                infos[id(param)] = _tie(first, info)
    found, indices = tuple(infos.values()), {key: at for at, key in enumerate(infos)}
    inventory = Inventory(
        found,
        {path: len(numbers) for path, numbers in stacks.items()},
        tuple(moving_norms(tree, model, found, indices)),
        frozenset(outside_adapters(tree, model, found, indices)),
        {indices[key]: ndim for key, ndim in tree.lazy_ndims.items()},
    )
    return inventory, params


def _all_facts(part: Part, end: RoleGuess, known: dict[tuple[Part, RoleGuess], list[_Facts]]) -> list[_Facts]:
    """The facts of every parameter in `part`, in model order."""
    if (part, end) not in known:
        runs = {slot.offset: [_facts(part, slot, end)] for slot in part.slots}
        runs |= {child.offset: _all_facts(child.part, end, known) for child in part.children}
        known[part, end] = [facts for offset in sorted(runs) for facts in runs[offset]]
    return known[part, end]


def _facts(part: Part, slot: Slot, end: RoleGuess) -> _Facts:
    return _Facts(slot.shape, slot.module_types, *infer_roles(part, slot).merge(end))


@cache
def _describe(dtype: torch.dtype) -> tuple[str, bool]:
    return str(dtype).removeprefix("torch."), dtype.is_floating_point or dtype.is_complex


def _tie(first: ParamInfo, other: ParamInfo) -> ParamInfo:
    """One parameter that was met under two names."""
    roles, possible = RoleGuess(first.roles, first.possible_roles).merge(
        RoleGuess(other.roles, other.possible_roles)
    )
    return first._replace(
        names=first.names + other.names,
        module_types=first.module_types | other.module_types,
        roles=roles,
        possible_roles=possible,
        blocks=tuple(dict.fromkeys(first.blocks + other.blocks)),
        use_order=min(first.use_order, other.use_order),
    )
