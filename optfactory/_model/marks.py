"""The roles that a parameter has beside its main one: `expert`, `router`, and the reasons for `no_decay`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache

from torch import nn

from optfactory._model.info import ParamInfo
from optfactory._model.tree import Child, Part, Tree
from optfactory._model.words import name_has
from optfactory._model.wrappers import clean_name


def mixture_roles(root: Part) -> dict[str, list[range]]:
    """The positions, in the tree's lists, of the routed experts' parameters and of their routers'."""

    @cache
    def inside(part: Part) -> tuple[tuple[str, int, int], ...]:
        has_experts = any(map(_leads_to_experts, part.children))
        found = [("router", s.offset, 1) for s in part.slots if has_experts and _is_router(s.name)]
        for child in part.children:
            if _is_experts(child):
                # Some keep their router among them.
                members = [
                    *((s.name, s.offset, 1) for s in child.part.slots),
                    *map(_span, child.part.children),
                ]
                found += [
                    ("router" if name_has(name, "router") else "expert", child.offset + start, size)
                    for name, start, size in members
                ]
            elif has_experts and _is_router_module(child):
                found.append(("router", child.offset, child.part.size))
            else:
                found += [(role, child.offset + start, size) for role, start, size in inside(child.part)]
        return tuple(found)

    return {
        role: [range(a, a + size) for own, a, size in inside(root) if own == role]
        for role in ("expert", "router")
    }


def _span(child: Child) -> tuple[str, int, int]:
    return child.name, child.offset, child.part.size


def _is_experts(child: Child) -> bool:
    """A shared expert is an ordinary layer, and a module that holds both the experts and their router is neither."""
    is_named = name_has(child.name, "experts") or name_has(type(child.part.module).__name__, "experts")
    holds_experts = any(name_has(inner.name, "experts") for inner in child.part.children)
    return is_named and not name_has(child.name, "shared") and not holds_experts


def _leads_to_experts(child: Child) -> bool:
    """The experts themselves, or a module that is named after them and wraps them without their router."""
    inner = child.part
    has_router = any(_is_router(slot.name) for slot in inner.slots) or any(
        map(_is_router_module, inner.children)
    )
    is_wrapper = name_has(child.name, "experts") and not name_has(child.name, "shared") and not has_router
    return _is_experts(child) or (is_wrapper and any(map(_leads_to_experts, inner.children)))


def _is_router_module(child: Child) -> bool:
    return _is_router(child.name) or name_has(type(child.part.module).__name__, "router")


def _is_router(name: str) -> bool:
    return (name_has(name, "router") or name in ("gate", "gate.weight")) and not name_has(name, "shared")


def exempt_from_decay(
    tree: Tree, model: nn.Module, infos: Sequence[ParamInfo], params: Sequence[nn.Parameter]
) -> set[int]:
    """Position tables, class tokens and what the model marks. Norms, biases and vectors show in `ParamInfo`."""
    marked = set(map(id, _marked_by_modules(tree, model)))
    return {
        at
        for at, (info, param) in enumerate(zip(infos, params, strict=True))
        if (marked and id(param) in marked)
        or vars(param).get("_no_weight_decay")
        or ("embedding" in info.roles and _is_positional(info))
    }


def _is_positional(info: ParamInfo) -> bool:
    if (
        "head" in info.roles
        or name_has(info.name, "adapter")
        or not info.module_types.isdisjoint({"Linear", "_ConvNd"})
    ):
        return False
    owner, _, own = info.name.rpartition(".")
    # A bare parameter is a position table or a token, and a lookup table says which it is.
    return not name_has(own, "weight") or name_has(owner.rpartition(".")[2], "position")


def _marked_by_modules(tree: Tree, model: nn.Module) -> Iterator[nn.Parameter]:
    """timm's and Swin's conventions: methods that give names, or parts of names, from their own module down."""
    methods = ("no_weight_decay", "no_weight_decay_keywords")
    classes = {type(part.module) for part in tree.parts}
    if not (marking := tuple(cls for cls in classes if any(hasattr(cls, method) for method in methods))):
        return
    for module in model.modules():
        if not isinstance(module, marking):
            continue
        names, keywords = (_strings_from(module, method) for method in methods)
        if not names and not keywords:
            continue
        for path, param in module.named_parameters():
            name = clean_name(path)
            if any(fnmatchcase(name, pattern) for pattern in names) or any(word in name for word in keywords):
                yield param


def _strings_from(module: nn.Module, method: str) -> list[str]:
    with suppress(Exception):  # It may be absent, or be something else that has this name.
        return [text for text in getattr(module, method)() if isinstance(text, str)]
    return []
