"""Find the optimizer block in a training config, and notice what was meant to be inside it."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise

from optfactory._problems import Problems
from optfactory._source.interpolation import Cursor, Resolver, references
from optfactory._source.nodes import Node

Path = tuple[str, ...]

BLOCK_PATHS = (("optimizer",), ("optimizer_config",), ("parameters", "optimizer"))

# Beside the block, these can only be a slip of the indentation. Other tools have keys like the rest.
_OURS_ALONE = {"param_groups", "disable_grad", "enable_grad", "train_only", "frozen_modules", "block_pattern"}
_USUAL_ARGUMENTS = {"lr", "weight_decay", "betas", "eps", "momentum"}


def locate(root: Node, resolver: Resolver) -> tuple[Path, Cursor]:
    """The block's path and the block as written. A config with none of the paths is the block."""
    found, broken = {}, Problems()
    for path in BLOCK_PATHS:
        with broken.collecting():
            holder = resolver.find(Cursor(root), path[:-1])
            if holder and (block := holder.child(path[-1])):
                found[path] = block
    filled = [path for path, block in found.items() if _is_set(block.node)]
    if len(filled) > 1:
        both = " and ".join(".".join(path) for path in filled)
        raise root.place.error(f"{both} are both there.", "Keep one, or pass the block itself.")
    if not filled:
        broken.raise_errors()
    return next(((path, found[path]) for path in [*filled, *found]), ((), Cursor(root)))


def path_from(root: Node, cursor: Cursor) -> Path | None:
    """The keys that lead from `root` to a mapping, or None if it lies elsewhere or inside a list."""
    nodes = (*cursor.parents, cursor.node)
    if nodes[0] is not root or not all(isinstance(node.value, dict) for node in nodes):
        return None
    steps = pairwise(nodes)
    keys = [
        next((key for key, item in outer.read().items() if item is inner), None) for outer, inner in steps
    ]
    return None if None in keys else tuple(map(str, keys))


def check_indentation(
    written: Cursor, path: Path, block: Node, block_keys: Collection[str], problems: Problems
) -> None:
    """Report keys that stand beside the block as it is `written`, where nothing reads them."""
    probably_ours = {*block_keys, *_USUAL_ARGUMENTS} - {"name"}
    referenced = {keys[0] for keys in references(written.parents[0])}
    for key, node in written.parents[-1].read().items():
        is_overruled = key in block.read() and key not in _OURS_ALONE
        if key in probably_ours and key not in referenced and _is_set(node) and not is_overruled:
            problems.report(
                "error" if key in _OURS_ALONE else "warn",
                node.place,
                f"{key} stands beside the optimizer block, where it has no effect.",
                f"Indent it under {path[-1]}. If it is meant for other code, pass the block alone.",
            )


def _is_set(node: Node) -> bool:
    return node.value not in (None, "???")
