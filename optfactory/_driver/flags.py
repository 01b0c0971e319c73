"""Keep the model's `requires_grad` flags in line with the stages, and the groups' names in line with the model."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._driver.earlier_builds import note_switched
from optfactory._driver.norm_statistics import mark_frozen
from optfactory._setup import Setup
from optfactory._torch_private import refresh_fsdp2
from optfactory.optim._groups import entries, is_named, set_trainable


def set_flags(
    optimizer: Optimizer, model: nn.Module | None, setup: Setup, frozen: Set[str], is_forced: bool
) -> None:
    """With `is_forced`, the `frozen` parameters require a gradient too, as DDP's constructor needs."""
    changed: list[Any] = []
    forced = set()
    for name, param, _ in entries(optimizer):
        if name in setup.timeline.sometimes_frozen:
            is_trainable = is_forced or name not in frozen
            changed += [param] if param.requires_grad != is_trainable else []
            set_trainable(param, is_trainable)
            if is_forced and name in frozen:
                forced.add(param)
    if model is not None and setup.holds_norm_statistics:
        mark_frozen(model, forced)
    if model is not None and changed:
        note_switched(model, changed)
        refresh_fsdp2(model)


def rename_replaced(optimizer: Optimizer, live: Mapping[str, Tensor]) -> bool:
    """Take a group's names from the `live` ones again if they no longer fit. Returns whether any did not.

    Composer's surgery takes a module's parameters out of their group and appends those of its
    replacement. It leaves the names as they were, so they would label the wrong parameters.
    """
    # A flat parameter stands for many names.
    first_names = {
        param: name for name, param in reversed([*live.items()]) if not name.endswith("_flat_param")
    }
    has_renamed = False
    for group in optimizer.param_groups:
        pairs = zip(group.get("param_names", ()), group["params"], strict=False)
        fits = is_named(group) and all(live.get(name, param) is param for name, param in pairs)
        if not fits and all(param in first_names for param in group["params"]):
            group["param_names"] = [first_names[param] for param in group["params"]]
            has_renamed = True
    return has_renamed
