"""Check what an algorithm for matrices, such as `DecoupledMuon`, is given: shapes, layouts and splits."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence, Set

from optfactory._model.info import Inventory, ParamInfo
from optfactory._model.layouts import Layout, Split, infer_layouts, output_dim, shape_fault
from optfactory._plan.decisions import GroupDecision
from optfactory._problems import Problems, some

_QKV = re.compile(r"(.*?)\w*(?:qkv|query_key_value|c_attn)(?:_proj)?\.weight", re.IGNORECASE)


def check_matrices(
    inventory: Inventory, groups: Sequence[GroupDecision], trained: Set[int], problems: Problems
) -> None:
    """Check that what `DecoupledMuon` trains are matrices that fit `layout` and `split`. Skip frozen parameters."""
    groups = [group for group in groups if group.settings.algorithm.takes_matrices]
    if not groups:
        return
    layouts, ndims = infer_layouts(inventory), inventory.ndims()
    faulty = defaultdict(list)
    for group in groups:
        algorithm, options, places = group.settings.algorithm.name, group.options, group.settings.places
        for at in group.members:
            if at not in trained:
                continue
            info, layout = inventory.params[at], options.get("layout") or layouts[at]
            if at in inventory.lazy_ndims and (inventory.lazy_ndims[at] is None or ndims[at] > 1):
                continue  # It has no sizes yet, so the first step checks it.
            if info.dtype.startswith("complex"):
                faulty[group.place, algorithm, "Give it to another optimizer."].append(
                    (info.name, "is complex")
                )
            elif fault := shape_fault(info.shape, layout, options.get("split")):
                cause, hint = fault
                if ndims[at] < 2:
                    place = group.place
                    hint = f"Give {algorithm} a rule with role: matrix, under another optimizer for the rest."
                else:
                    key = "layout" if shape_fault(info.shape, layout, None) else "split"
                    place = places.get(key, group.place)
                faulty[place, algorithm, hint].append((info.name, cause))
    for (place, algorithm, hint), ((name, cause), *others) in faulty.items():
        more = f" Nor can it take {some([other for other, _ in others], 2)}." if others else ""
        problems.error(place, f"{algorithm} cannot take {name}: it {cause}.{more}", hint)
    _check_splits(
        inventory, [group for group in groups if group.options.get("split")], trained, layouts, problems
    )


def _check_splits(
    inventory: Inventory,
    groups: Sequence[GroupDecision],
    trained: Set[int],
    layouts: Sequence[Layout],
    problems: Problems,
) -> None:
    """Warn of a `split` that fits a weight's shape, but may cut through its queries, keys or values."""
    if not groups:
        return
    widths = defaultdict(set)
    for info, layout in zip(inventory.params, layouts, strict=True):
        if len(info.shape) == 2 and not _QKV.fullmatch(info.name):
            widths[info.name.removesuffix(".weight").rpartition(".")[0]].add(info.shape[layout == "out_in"])
    doubts = defaultdict(list)
    for group in groups:
        split, place = group.options["split"], group.settings.places.get("split", group.place)
        for at in group.members:
            info, layout = inventory.params[at], group.options.get("layout") or layouts[at]
            if at not in trained or shape_fault(info.shape, layout, split):
                continue
            fused = _QKV.fullmatch(info.name)
            beside = widths[fused[1].removesuffix(".")] if fused else set()
            if doubt := _doubt(info, info.shape[output_dim(layout)], split, beside):
                doubts[place, doubt].append(info.name)
    for (place, (cause, hint)), names in doubts.items():
        problems.warn(place, f"split may cut {some(names, 2)} wrongly: {cause}.", hint)


def _doubt(info: ParamInfo, outputs: int, split: Split, widths: Set[int]) -> tuple[str, str] | None:
    """`widths` are the numbers of inputs of the layers beside a fused attention projection."""
    if split == 3 and len(widths) == 1:
        # The one other projection takes in what the heads give, which is as wide as the queries.
        queries = min(widths)
        keys, is_odd = divmod(outputs - queries, 2)
        if 0 < keys < queries and not is_odd:
            return "it has fewer keys and values than queries", f"Write split: [{queries}, {keys}, {keys}]."
    found = info.interleaving
    if not found or found.outputs != outputs:
        return None
    if found.repeats is None and split == found.parts:
        sizes = [outputs // found.parts] * found.parts
        return (
            "the source of its module's forward does not show whether the parts alternate by head",
            f"If they lie one after another, write split: {sizes}. If they alternate, leave split out.",
        )
    sizes = list(split) if isinstance(split, Sequence) else []
    if found.repeats and len(sizes) <= found.parts and any(size % found.repeats for size in sizes):
        return (
            f"its parts alternate {found.repeats} times along the outputs",
            f"Give each part's whole size, which is a multiple of {found.repeats}.",
        )
    return None
