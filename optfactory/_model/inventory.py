"""Take a model's inventory. The model is only read: nothing is changed, and `forward` never runs."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from optfactory._model.depth import Stretch, stretches
from optfactory._model.ends import find_ends, heads_of_members, sites_by_member
from optfactory._model.flow import Site, trace
from optfactory._model.fused import find_interleavings
from optfactory._model.info import Chain, Inventory, ParamInfo
from optfactory._model.marks import exempt_from_decay, mixture_roles
from optfactory._model.module_facts import gaps, outside_adapters, tracking_norms
from optfactory._model.parts import Members, Parts
from optfactory._model.roles import RoleGuess, infer_roles
from optfactory._model.stacks import find_stacks
from optfactory._model.task_head import find_task_head
from optfactory._model.tree import Part, Shape, Slot, Tree


class _Facts(NamedTuple):
    """What parameters in the same slot of the same kind of module have in common."""

    shape: Shape
    module_types: frozenset[str]
    roles: frozenset[str]
    possible_roles: frozenset[str]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter under each of its names, without wrappers' segments."""
    if isinstance(model, Parts):
        return {name: param for part in model for name, param in named_parameters(part).items()}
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
    for param, interleaving in find_interleavings(tree, model):
        if id(param) in infos:
            infos[id(param)] = infos[id(param)]._replace(interleaving=interleaving)
    found, indices = tuple(infos.values()), {key: at for at, key in enumerate(infos)}
    in_order = stretches(tree.root)
    inventory = Inventory(
        found,
        {path: len(numbers) for path, numbers in stacks.items()},
        _chain(tree, in_order, indices),
        {
            "no_decay": frozenset(exempt_from_decay(tree, model, found, params)),
            **_head_marks(tree, sites, ends, in_order, found, indices),
            **{
                role: frozenset(indices[id(tree.params[at])] for span in spans for at in span)
                for role, spans in mixture_roles(tree.root).items()
            },
        },
        tuple(gaps(tree, stacks)),
        tuple(tracking_norms(tree, model, indices)),
        frozenset(outside_adapters(tree, model, found, indices)),
        {indices[key]: ndim for key, ndim in tree.lazy_ndims.items()},
    )
    return inventory, params


def _head_marks(
    tree: Tree,
    sites: list[Site],
    ends: dict[Site, RoleGuess],
    in_order: list[Stretch],
    infos: tuple[ParamInfo, ...],
    indices: dict[int, int],
) -> dict[str, frozenset[int]]:
    def params_of(chosen: set[Site]) -> frozenset[int]:
        return frozenset(indices[id(param)] for site in chosen for param in tree.params[site.span])

    outputs = {site for site, guess in ends.items() if "head" in guess.roles}
    in_blocks = {at for run in in_order if run.block for at in range(run.start, run.start + run.size)}
    blocks = {site for site in sites if site.block or site.start in in_blocks}
    own_outputs = set(heads_of_members(sites))
    task_head, own_task_head = find_task_head(tree.root, sites, blocks, outputs), set[Site]()
    parts = {child.name: child.part for child in tree.root.children}
    for name, own in sites_by_member(sites).items():
        if name in parts and not own_outputs.isdisjoint(own):
            found = find_task_head(parts[name], own, blocks, own_outputs, name)
            own_task_head |= found
            if isinstance(tree.root.module, Members) and not outputs.isdisjoint(own):
                task_head |= found
    embeddings = {at for at, info in enumerate(infos) if "embedding" in info.roles}
    return {
        "own_head": params_of(own_outputs),
        "task_head": params_of(task_head) - embeddings,
        "own_task_head": params_of(own_task_head) - embeddings,
    }


def _chain(tree: Tree, found: list[Stretch], indices: dict[int, int]) -> Chain:
    paths: list[str] = []
    places = [0] * len(tree.params)
    for before, stretch in zip([None, *found], found, strict=False):
        paths += [stretch.block] if stretch.block else []
        # A norm that follows a bare layer in its list is a part of that layer, as in VGG.
        is_own_norm = before and before.block and not stretch.block and _is_norm_of(tree, before, stretch)
        place = 2 * len(paths) - bool(stretch.block or is_own_norm)
        places[stretch.start : stretch.start + stretch.size] = [place] * stretch.size
    if len(indices) < len(places):  # A tied parameter stands where it is first used.
        first = dict(sorted(zip(map(id, tree.params), places, strict=True), key=lambda pair: -pair[1]))
        places = [first[key] for key in indices]
    return Chain(tuple(paths), tuple(places))


def _is_norm_of(tree: Tree, block: Stretch, other: Stretch) -> bool:
    container, _, number = tree.names[other.start].rpartition(".")[0].rpartition(".")
    is_bare_layer = tree.names[block.start].rpartition(".")[0] == block.block
    is_beside = number.isdecimal() and str(block.block).rpartition(".")[0] == container
    return is_bare_layer and is_beside and tree.params[other.start].data.ndim == 1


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
        embedding_names=_embedding_names(first) + _embedding_names(other),
    )


def _embedding_names(info: ParamInfo) -> tuple[str, ...]:
    return info.names if len(info.names) == 1 and "embedding" in info.roles else info.embedding_names
