"""How a weight holds its matrices: which dimension is its outputs, and whether it is a stack of experts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from optfactory._model.info import Inventory, ParamInfo
from optfactory._model.words import name_has

Layout = Literal["out_in", "in_out", "experts_out_in", "experts_in_out", "experts_parts_out_in"]
"""The order of the dimensions. Any after `out` and `in` are a convolution's kernel, and count as inputs.
`parts` are the projections that each expert keeps in one weight, such as its gate and its up projection."""
Split = int | Sequence[int] | None

_PROJECTS_DOWN = re.compile(r"down|out|w_?2|fc_?2|wo|c_proj")


def has_experts(layout: Layout) -> bool:
    return layout.startswith("experts")


def has_parts(layout: Layout) -> bool:
    return "parts" in layout


def output_dim(layout: Layout) -> int:
    return has_experts(layout) + has_parts(layout) + layout.endswith("in_out")


def shape_fault(shape: Sequence[int], layout: Layout, split: Split) -> tuple[str, str] | None:
    """Why a weight cannot be read as matrices, in words that follow its name, and the way out."""
    if len(shape) < 2:
        return f"has shape {tuple(shape)}, so it is not a matrix", "Give it to another optimizer."
    if len(shape) < (needed := 2 + has_experts(layout) + has_parts(layout)):
        return (
            f"has shape {tuple(shape)}, and layout {layout} needs {needed} dimensions",
            "Leave layout out for it.",
        )
    outputs, hint = shape[output_dim(layout)], "Set split only for the fused weights that it fits."
    if isinstance(split, int) and outputs % split:
        return f"has {outputs} outputs, which split {split} does not divide", hint
    if isinstance(split, Sequence) and sum(split) != outputs:
        return f"has {outputs} outputs, but split {list(split)} adds up to {sum(split)}", hint
    return None


def split_repeats(info: ParamInfo, layout: Layout, split: Split) -> int:
    """How often the parts that `split` names alternate along a weight's outputs: 1 if they do not.

    A split into more pieces than the projection has parts, such as one for each head, means consecutive outputs.
    """
    found = info.interleaving
    if not found or not found.repeats or not split or shape_fault(info.shape, layout, split):
        return 1
    if found.outputs != info.shape[output_dim(layout)]:  # Such as the first of LoRA's two matrices.
        return 1
    if isinstance(split, int):
        fits = split == found.parts and found.outputs % (split * found.repeats) == 0
    else:
        fits = len(split) <= found.parts and not any(size % found.repeats for size in split)
    return found.repeats if fits else 1


def infer_layouts(inventory: Inventory) -> list[Layout]:
    """Each parameter's layout, from its layer's class and the shapes of the parameters beside it."""
    below = defaultdict(list)
    for info in inventory.params:
        path = info.name
        for _ in range(3):  # Far enough up for a router to stand beside its experts.
            path = _parent(path)
            below[path].append(info)
            if not path:
                break
    experts = inventory.marks.get("expert", ())
    return [
        "out_in" if at not in experts and _is_cut_into_heads(info) else _layout(info, ndim, below)
        for at, (info, ndim) in enumerate(zip(inventory.params, inventory.ndims(), strict=True))
    ]


def _is_cut_into_heads(info: ParamInfo) -> bool:
    """A square attention projection that is stored as (width, heads, size of a head)."""
    return (
        len(info.shape) == 3
        and info.shape[0] == info.shape[1] * info.shape[2]
        and name_has(info.name, "attention")
    )


def _layout(info: ParamInfo, ndim: int, below: dict[str, list[ParamInfo]]) -> Layout:
    types, owner = info.module_types, _parent(info.name)
    is_linear = any(name.endswith("Linear") for name in types)
    # A linear layer has no kernel, so whatever comes before its outputs and inputs counts its matrices.
    if is_linear and len(info.shape) == 4:
        return "experts_parts_out_in"
    if "Linear" in types and len(info.shape) == 3:
        return "experts_out_in"
    if ndim < 2 or types & {"Linear", "Bilinear"}:
        return "out_in"
    if any(name.startswith("ConvTranspose") for name in types):
        return "in_out"
    if ndim == 2:
        # transformers' Conv1D is a linear layer. When it is square, nothing but its name tells its order.
        return "in_out" if "Conv1D" in types or _bias_fits_columns(info, below[owner]) else "out_in"
    if ndim > 3 or len(info.shape) != 3 or any(re.search(r"Conv(?!ex|er)", name) for name in types):
        return "out_in"
    return "experts_in_out" if _has_inputs_first(info, below[_parent(owner)]) else "experts_out_in"


def _bias_fits_columns(weight: ParamInfo, beside: list[ParamInfo]) -> bool:
    name = f"{weight.name.removesuffix('weight')}bias"
    rows, columns = weight.shape
    return rows != columns and any(other.name == name and other.shape == (columns,) for other in beside)


def _has_inputs_first(experts: ParamInfo, nearby: list[ParamInfo]) -> bool:
    count = experts.shape[0]
    stacks = [other for other in nearby if len(other.shape) == 3 and other.shape[0] == count]
    # A fused gate and up projection has twice as many outputs as its down projection has inputs.
    for _, rows, columns in (up.shape for up in stacks):
        if any(down.shape[1:] == (columns, rows / 2) for down in stacks):
            return False
        if any(down.shape[1:] == (columns / 2, rows) for down in stacks):
            return True
    # Otherwise the router tells the model's width, which one projection reads and the other writes.
    routers = [o.shape for o in nearby if len(o.shape) == 2 and o.shape[0] == count and "bias" not in o.roles]
    if not routers or experts.shape[1] == experts.shape[2]:
        return False
    projects_down = _PROJECTS_DOWN.search(experts.name.removesuffix(".weight").rpartition(".")[2])
    return experts.shape[2 if projects_down else 1] == routers[0][1]


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
