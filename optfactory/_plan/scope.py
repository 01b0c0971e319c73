"""Narrow an inventory to what one optimizer owns, or bind a whole model's inventory to the parts that a rank holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from optfactory._model.info import Inventory
from optfactory._plan.depth import with_real_blocks
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Problems, did_you_mean, nearest, some
from optfactory._spec.spec import Spec


class HeldParam(NamedTuple):
    """A parameter as a pipeline part has it."""

    names: Sequence[str]
    shape: tuple[int, ...]
    requires_grad: bool


def in_scope(spec: Spec, inventory: Inventory, problems: Problems) -> list[int]:
    """The indices of the parameters that the optimizer owns."""
    inventory = with_real_blocks(inventory) if spec.depth == "blocks" else inventory
    index, known = ParamIndex(inventory, problems, spec.depth, has_on_empty=False), len(problems.errors)
    selected = index.select(spec.scope, spec.on_empty)
    index.review(spec.scope, selected)
    if not selected and len(problems.errors) == known:
        problems.error(spec.place.child("scope"), "the scope is empty, so the optimizer would own nothing.")
    if not selected:
        problems.raise_errors()
    return sorted(selected)


def with_own_head(scoped: Inventory) -> Inventory:
    """Give a scope that lacks the model's head its own. It may be a model in itself, as a GAN's generator is."""
    params, found = list(scoped.params), scoped.marks.get("own_head", frozenset())
    if not found or any("head" in info.roles for info in params):
        return scoped
    last = max(params, key=lambda info: info.use_order).name.partition(".")[0]
    for at in found:
        info = params[at]
        if info.name.partition(".")[0] == last:
            params[at] = info._replace(
                roles=info.roles - {"matrix"} | {"head"}, possible_roles=info.possible_roles - {"head"}
            )
    own = {at for at in scoped.marks["own_task_head"] if params[at].name.partition(".")[0] == last}
    marks = {**scoped.marks, "task_head": scoped.marks["task_head"] | own}
    return replace(scoped, params=tuple(params), marks=marks)


def check_numbers(whole: Inventory, part: Inventory, problems: Problems) -> None:
    """Report a pipeline part whose layers were renumbered from 0, as slicing a `ModuleList` does.

    It shows in the last part, which has the modules after the last layer but seems to lack that layer.
    """
    in_blocks = [info for info in whole.params if info.blocks]
    last = max(in_blocks, key=lambda info: info.use_order, default=None)
    names = {name for info in part.params for name in info.names}
    if last is None or last.name in names:
        return
    own = [info for info in in_blocks if info.name in names and info.blocks[0].stack == last.blocks[0].stack]
    after = [info for info in whole.params if info.name in names and info.use_order > last.use_order]
    holds_first_layer = min(whole.params, key=lambda info: info.use_order).name in names
    if own and after and not holds_first_layer:
        problems.error(
            Place("whole"),
            f"the part has {own[-1].blocks[0].path} and then {after[0].name}, but not {last.blocks[0].path}.",
            "A slice of a ModuleList numbers its blocks from 0 again. "
            "Keep them in a ModuleDict, under their own numbers.",
        )


def bind(whole: Inventory, held: Sequence[HeldParam], problems: Problems) -> tuple[Inventory, list[int]]:
    """Return `whole` with the names and `requires_grad` of `held`, and the index in it of each of `held`.

    Weights that the whole has tied are separate tensors in two parts, so each of those gets its own entry.
    """
    indices: Mapping[str, int] = {name: at for at, info in enumerate(whole.params) for name in info.names}
    place = Place("whole")
    if unknown := [name for param in held for name in param.names if name not in indices]:
        hint = (
            did_you_mean(nearest(unknown[0], indices)[:1])
            or "A part keeps the names and the layer numbers of the whole."
        )
        problems.error(place, f"it lacks {some(unknown)}, which the part has.", hint)
        problems.raise_errors()
    sources, bound = list(range(len(whole.params))), []
    taken: set[int] = set()
    for param in held:
        at = indices[param.names[0]]
        if param.shape != whole.params[at].shape:
            problems.error(
                place, f"{param.names[0]} is {whole.params[at].shape} in it, and {param.shape} in the part."
            )
        if at in taken:
            sources.append(at)
        bound.append(len(sources) - 1 if at in taken else at)
        taken.add(at)
    whole = whole.only(sources)
    params = list(whole.params)
    for at, param in zip(bound, held, strict=True):
        names = tuple(dict.fromkeys([*param.names, *params[at].names]))
        params[at] = params[at]._replace(
            names=names, requires_grad=param.requires_grad and params[at].requires_grad
        )
    return replace(whole, params=tuple(params), gaps=()), bound
