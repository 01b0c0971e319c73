"""Find the fused projections whose parts alternate along their outputs, as GPT-NeoX's do head by head."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from optfactory._model.cuts import read_cuts
from optfactory._model.info import Interleaving
from optfactory._model.tree import Part, Tree
from optfactory._model.words import name_has

_FUSED = re.compile(r"kv|key_?value|c_attn|gate_up", re.IGNORECASE)


def find_interleavings(tree: Tree, model: nn.Module) -> Iterator[tuple[nn.Parameter, Interleaving]]:
    """Each parameter of such a projection, its adapters' included."""
    names: dict[type, set[str]] = defaultdict(set)
    for part in tree.parts:
        for name in _may_be_fused(part):
            names[type(part.module)].add(name)
    if not names:
        return
    # Modules of one kind may differ in their number of heads, so each is read with its own attributes.
    for module in model.modules():
        if type(module) in names:
            for name, interleaving in read_cuts(module, names[type(module)]).items():
                member = getattr(module, name)
                for param in member.parameters() if isinstance(member, nn.Module) else [member]:
                    yield param, interleaving


def _may_be_fused(part: Part) -> Iterator[str]:
    """The projections that are named as fused ones are, or that triple the width in an attention layer."""
    is_attention = name_has(type(part.module).__name__, "attention")
    weights = [(slot.name, slot) for slot in part.slots]
    weights += [(child.name, slot) for child in part.children for slot in child.part.base.slots]
    for name, slot in weights:
        is_weight = len(slot.shape) > 1 and not name_has(slot.name, "bias")
        if is_weight and (_FUSED.search(name) or (is_attention and slot.shape[0] == 3 * slot.shape[1])):
            yield name
