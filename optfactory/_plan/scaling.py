"""Work out the scale that `layer_decay` and `block_pattern` give each parameter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

from optfactory._model.info import Block
from optfactory._plan.depth import DEPTH_HINT, number_blocks
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Policy, Problems, count, nearest_or_all, quoted, some
from optfactory._spec.scales import BlockPattern, LayerDecay, PartScale
from optfactory._spec.spec import Spec


@dataclass
class Scales:
    by_param: dict[int, float] = field(default_factory=dict)
    """The product of each parameter's scales other than 0. Absent means 1."""
    zeros: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """The rows that each `lr_scale: 0` freezes, by its config path. Like any freezing, it splits no group."""

    def apply(self, members: Iterable[int], scale: float, place: Place) -> None:
        if scale == 0:
            self.zeros[place.child("lr_scale").path].update(dict.fromkeys(members, -1))
        elif scale != 1:
            self.by_param.update({at: self.by_param.get(at, 1.0) * scale for at in members})


def decide_scales(spec: Spec, param_index: ParamIndex, problems: Problems) -> Scales:
    scales = Scales()
    for decay in spec.layer_decay or ():
        with problems.collecting():
            _apply_layer_decay(decay, spec, param_index, scales, problems)
    if spec.block_pattern:
        with problems.collecting():
            _apply_block_pattern(spec.block_pattern, spec.on_empty, param_index, scales, problems)
    return scales


def _apply_layer_decay(
    decay: LayerDecay, spec: Spec, index: ParamIndex, scales: Scales, problems: Problems
) -> None:
    tower = index.select([decay.tower], spec.on_empty) if decay.tower else None
    if decay.tower and not tower:
        return
    real = _real_depths(decay, index, tower)
    depths = real if index.depth == "blocks" else _depths_in_stack(decay, index, tower)
    if depths is None:
        raise decay.place.error(
            f"{'that part of the' if tower or decay.stack else 'the'} model has no repeated blocks."
        )
    params = index.inventory.params
    # Towers may share a tied embedding, which then takes the lower scale.
    if twice := [at for at in depths if at in scales.by_param and len(params[at].names) == 1]:
        raise decay.place.error(
            f"an earlier layer_decay already scales {some(index.names(twice), 2)}.",
            "Give each its own tower with modules.",
        )
    for at, depth in depths.items():
        scales.by_param[at] = min(decay.rate**depth, scales.by_param.get(at, math.inf))
    if index.depth is None and real is not None and real != depths:
        counted, blocks = (max(found.values(), default=1) - 1 for found in (depths, real))
        cause = (
            f"this counts {count(counted, 'block')}, and the model's {blocks} real ones give other scales."
        )
        problems.warn(decay.place, cause, DEPTH_HINT)
    elif decay.stack and not tower and len(spec.layer_decay or ()) == 1:
        unscaled = {
            b.stack or b.path: 0
            for at, info in enumerate(index.inventory.params)
            if at not in depths
            for b in info.blocks
        }
        if unscaled:
            hint = "Each tower can have its own decay: [{rate: 0.8, modules: a}, {rate: 0.9, modules: b}]."
            problems.warn(decay.place.child("stack"), f"{some(unscaled)} will train at the full rate.", hint)


def _depths_in_stack(decay: LayerDecay, index: ParamIndex, tower: Set[int] | None) -> dict[int, int]:
    """Each parameter's depth. Its scale is `decay.rate ** depth`."""
    stack = _find_stack(decay.stack, decay.place, index, tower)
    length = index.inventory.stacks[stack]
    # Last layer first, so that a parameter shared by several layers ends up with the first one's depth.
    blocks = sorted((block for block in index.blocks if block.stack == stack), reverse=True)
    depths = {at: length - block.number for block in blocks for at in index.blocks[block]}
    depths |= dict.fromkeys(index.inventory.feeders(stack), length + 1)
    return depths if tower is None else {at: depth for at, depth in depths.items() if at in tower}


def _real_depths(decay: LayerDecay, index: ParamIndex, tower: Set[int] | None) -> dict[int, int] | None:
    numbering = number_blocks(index.inventory, _under_stack(decay.stack, index, tower))
    if not numbering.paths:
        return None
    length, places = len(numbering.paths), index.inventory.chain.places
    depths = {at: length - number for number, members in enumerate(numbering.members) for at in members}
    first = min(places[at] for at in numbering.members[0])
    feeders = (at for at in (range(len(places)) if tower is None else tower) if places[at] < first)
    return depths | dict.fromkeys(feeders, length + 1)


def _under_stack(stack: str | None, index: ParamIndex, tower: Set[int] | None) -> Set[int] | None:
    """Narrow `tower` to the parameters under the module `stack`, which is what `stack` means in `depth: blocks`."""
    if stack is None:
        return tower
    infos = enumerate(index.inventory.params)
    return {at for at, info in infos if f".{stack}." in f".{info.name}" and (tower is None or at in tower)}


def _blocks_of(
    pattern: BlockPattern, index: ParamIndex, problems: Problems
) -> tuple[str, int, dict[Block, Set[int]]]:
    """The stack's path, its number of layers, and each layer's parameters."""
    real = number_blocks(index.inventory, _under_stack(pattern.stack, index, None))
    if index.depth == "blocks":
        if not real.paths:
            raise pattern.place.error(f"{pattern.stack or 'the model'} has no repeated blocks.")
        blocks = {Block("", n, path): real.members[n] for n, path in enumerate(real.paths)}
        return pattern.stack or "", len(blocks), dict(blocks)
    stack = _find_stack(pattern.stack, pattern.place, index, None)
    found: dict[Block, Set[int]] = {
        block: set(ats) for block, ats in index.blocks.items() if block.stack == stack
    }
    if index.depth is None and real.paths and {*real.paths} != {block.path for block in found}:
        cause = f"it is laid over {count(len(found), 'block')}, and the model's real blocks are {len(real.paths)}."
        problems.warn(pattern.place, cause, DEPTH_HINT)
    return stack, index.inventory.stacks[stack], found


def _apply_block_pattern(
    pattern: BlockPattern, on_empty: Policy, param_index: ParamIndex, scales: Scales, problems: Problems
) -> None:
    stack, length, all_blocks = _blocks_of(pattern, param_index, problems)
    has = f"{stack or 'the model'} has {count(length, 'block')}"
    if pattern.num_blocks not in (None, length):
        problems.error(pattern.place.child("num_blocks"), f"it is {pattern.num_blocks}, but {has}.")
    if len(pattern.pattern) > length:
        raise pattern.place.child("pattern").error(f"it has {len(pattern.pattern)} entries, but {has}.")

    laid = [pattern.pattern[number % len(pattern.pattern)] for number in range(length)]
    for kind in dict.fromkeys(laid):
        blocks = {block: members for block, members in all_blocks.items() if laid[block.number] == kind}
        inside = _paths_inside(blocks, param_index)
        for part in pattern.blocks[kind]:
            path = ".".join(part.path)
            named = (ats for name, ats in inside.items() if f"{name}.".startswith(f"{path}."))
            members = set[int]().union(*(named if path else blocks.values()))
            if path and not members:
                cause = f"{quoted(path)} is no submodule of a {quoted(kind)} block."
                param_index.report_empty(on_empty, part.place, cause, _nearest_parts(part, inside))
            scales.apply(members, part.scale, part.place)


def _paths_inside(blocks: Mapping[Block, Set[int]], param_index: ParamIndex) -> dict[str, list[int]]:
    """The parameters of these layers, keyed by their names relative to the layer."""
    inside = defaultdict(list)
    for block, members in blocks.items():
        prefix = f"{block.path}."
        for at in members:
            for name in param_index.inventory.params[at].names:
                if name.startswith(prefix):
                    inside[name.removeprefix(prefix)].append(at)
    return inside


def _nearest_parts(part: PartScale, names: Iterable[str]) -> str:
    paths = list(dict.fromkeys(".".join(name.split(".")[: len(part.path)]) for name in names))
    return nearest_or_all(".".join(part.path), paths)


def _find_stack(wanted: str | None, place: Place, index: ParamIndex, tower: Set[int] | None) -> str:
    """The one stack in `tower` whose path is `wanted`, or contains it as whole dotted segments."""
    inside = {
        block.stack
        for block, members in index.blocks.items()
        if tower is None or not tower.isdisjoint(members)
    }
    stacks = [path for path in index.inventory.stacks if path in inside]
    if wanted in stacks:
        return str(wanted)
    if not stacks:
        raise place.error("the model has no stack of numbered blocks.", index.depth_hint())
    found = [path for path in stacks if wanted is None or f".{wanted}." in f".{path}."]
    if len(found) == 1:
        return found[0]
    if not found:
        hint = nearest_or_all(str(wanted), stacks)
        raise place.child("stack").error(f"{quoted(str(wanted))} is no block stack.", hint)
    raise place.error(
        f"there are several block stacks: {some(found, 12)}.",
        f"Name one, as in stack: {found[0]}. To count through all of them in the order of use, set depth: blocks.",
    )
