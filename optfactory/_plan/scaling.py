"""Work out the scale that `layer_decay` and `block_pattern` give each parameter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from optfactory._model.info import Block, Inventory
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Policy, Problems, count, nearest_or_all, quoted, some
from optfactory._spec.scales import BlockPattern, LayerDecay, PartScale
from optfactory._spec.spec import Spec


@dataclass
class Scales:
    factors: dict[int, float] = field(default_factory=dict)
    """The product of each parameter's scales other than 0. Absent means 1."""
    zeros: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """What a scale of 0 freezes, by the scale's path. Like any freeze, it leaves the layout alone."""

    def apply(self, members: Iterable[int], scale: float, place: Place) -> None:
        if scale == 0:
            self.zeros[place.child("lr_scale").path].update(members)
        elif scale != 1:
            self.factors.update({at: self.factors.get(at, 1.0) * scale for at in members})


def decide_scales(spec: Spec, param_index: ParamIndex, problems: Problems) -> Scales:
    scales = Scales()
    if spec.layer_decay:
        with problems.collecting():
            _apply_layer_decay(spec.layer_decay, param_index, scales)
    if spec.block_pattern:
        with problems.collecting():
            _apply_block_pattern(spec.block_pattern, spec.on_empty, param_index, scales, problems)
    return scales


def _apply_layer_decay(decay: LayerDecay, param_index: ParamIndex, scales: Scales) -> None:
    stack = _find_stack(decay.stack, decay.place, param_index.inventory)
    length = param_index.inventory.stacks[stack]
    # From the top down, so that what blocks share is as low as its first use.
    blocks = sorted((block for block in param_index.blocks if block.stack == stack), reverse=True)
    depths = {at: length - block.number for block in blocks for at in param_index.blocks[block]}
    depths |= dict.fromkeys(param_index.inventory.feeders(stack), length + 1)
    scales.factors.update({at: decay.rate**depth for at, depth in depths.items()})


def _apply_block_pattern(
    pattern: BlockPattern, on_empty: Policy, param_index: ParamIndex, scales: Scales, problems: Problems
) -> None:
    stack = _find_stack(pattern.stack, pattern.place, param_index.inventory)
    length = param_index.inventory.stacks[stack]
    has = f"{stack or 'the model'} has {count(length, 'block')}"
    if pattern.num_blocks not in (None, length):
        problems.error(pattern.place.child("num_blocks"), f"it is {pattern.num_blocks}, but {has}.")
    if len(pattern.pattern) > length:
        raise pattern.place.child("pattern").error(f"it has {len(pattern.pattern)} entries, but {has}.")

    laid = [pattern.pattern[number % len(pattern.pattern)] for number in range(length)]
    for kind in dict.fromkeys(laid):
        blocks = [
            block for block in param_index.blocks if block.stack == stack and laid[block.number] == kind
        ]
        inside = _paths_inside(blocks, param_index)
        for part in pattern.blocks[kind]:
            path = ".".join(part.path)
            members = {
                at
                for name, ats in inside.items()
                if not path or f"{name}.".startswith(f"{path}.")
                for at in ats
            }
            if path and not members:
                cause = f"{quoted(path)} is no submodule of a {quoted(kind)} block."
                param_index.report_empty(on_empty, part.place, cause, _nearest_parts(part, inside))
            scales.apply(members, part.scale, part.place)


def _paths_inside(blocks: Iterable[Block], param_index: ParamIndex) -> dict[str, list[int]]:
    """The parameters of these blocks, by their names from the block down."""
    inside = defaultdict(list)
    for block in blocks:
        prefix = f"{block.path}."
        for at in param_index.blocks[block]:
            for name in param_index.inventory.params[at].names:
                if name.startswith(prefix):
                    inside[name.removeprefix(prefix)].append(at)
    return inside


def _nearest_parts(part: PartScale, names: Iterable[str]) -> str:
    paths = list(dict.fromkeys(".".join(name.split(".")[: len(part.path)]) for name in names))
    return nearest_or_all(".".join(part.path), paths)


def _find_stack(wanted: str | None, place: Place, inventory: Inventory) -> str:
    """The one stack whose path is `wanted`, or holds it as whole segments."""
    if wanted in inventory.stacks:
        return str(wanted)
    if not inventory.stacks:
        raise place.error("the model has no stack of numbered blocks.")
    found = [path for path in inventory.stacks if wanted is None or f".{wanted}." in f".{path}."]
    if len(found) == 1:
        return found[0]
    if not found:
        hint = nearest_or_all(str(wanted), inventory.stacks)
        raise place.child("stack").error(f"{quoted(str(wanted))} is no block stack.", hint)
    raise place.error(
        f"there are several block stacks: {some(found, 12)}.", f"Name one, as in stack: {found[0]}."
    )
