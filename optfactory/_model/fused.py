"""Find the fused projections whose parts alternate along their outputs, as GPT-NeoX's do head by head."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Set

from torch import nn

from optfactory._model.cuts import count_outputs, read_cuts
from optfactory._model.info import Interleaving
from optfactory._model.tree import Part, Tree
from optfactory._model.words import name_has

_FUSED = re.compile(r"kv|key_?value|c_attn|gate_up", re.IGNORECASE)
_POSITION = re.compile(r"layer_(id|index|number)")


def find_interleavings(tree: Tree, model: nn.Module) -> Iterator[tuple[nn.Parameter, Interleaving]]:
    """Each parameter of such a projection, its adapters' included."""
    names: dict[type, set[str]] = defaultdict(set)
    for part in tree.parts:
        for name in _may_be_fused(part):
            names[type(part.module)].add(name)
    if not names:
        return
    known: dict[tuple[object, ...], dict[str, Interleaving]] = {}
    for module in model.modules():
        if type(module) not in names:
            continue
        if (settings := _settings(module, names[type(module)])) not in known:
            known[settings] = read_cuts(module, names[type(module)])
        for name, interleaving in known[settings].items():
            member = getattr(module, name)
            for param in member.parameters() if isinstance(member, nn.Module) else [member]:
                yield param, interleaving


def _settings(module: nn.Module, names: Set[str]) -> tuple[object, ...]:
    """What a reading depends on. Modules with the same shapes may still differ in their number of heads."""
    numbers = [
        item for item in vars(module).items() if isinstance(item[1], int) and not _POSITION.match(item[0])
    ]
    members = [getattr(module, name, None) for name in names]
    sizes = [
        member.shape if isinstance(member, nn.Parameter) else count_outputs(member) for member in members
    ]
    return type(module), id(vars(module).get("config")), *numbers, *sizes


def _may_be_fused(part: Part) -> Iterator[str]:
    """The projections that are named as fused ones are, or that triple the width in an attention layer."""
    is_attention = name_has(type(part.module).__name__, "attention")
    weights = [(slot.name, slot) for slot in part.slots]
    weights += [(child.name, slot) for child in part.children for slot in child.part.base.slots]
    for name, slot in weights:
        is_weight = len(slot.shape) > 1 and not name_has(slot.name, "bias")
        if is_weight and (_FUSED.search(name) or (is_attention and slot.shape[0] == 3 * slot.shape[1])):
            yield name
