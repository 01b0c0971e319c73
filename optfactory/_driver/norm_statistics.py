"""`freeze_norm_stats`: have a norm keep and use its running statistics for as long as it is frozen.

Two hooks on the norm look at its parameters' flags in each forward pass. So it follows the stages with no
link to the optimizer, and so does a copy of the model.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from torch import Tensor, nn

from optfactory._model.module_facts import deciding_parameters, norms_with_statistics
from optfactory._problems import some, warn


class _TrueButNotInACopy:
    """A copy that is made inside `all_stages_trainable` is outside that block, and goes by its own flags."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def hold_statistics(model: nn.Module, owned: Set[Tensor], is_wanted: bool) -> list[str]:
    """Returns the paths of the norms that had no hooks yet."""
    new = []
    for path, norm in norms_with_statistics(model):
        deciding, attributes = deciding_parameters(model, path), vars(norm)
        has_hooks = "_optfactory_is_watched" in attributes
        if not deciding or not owned >= set(deciding) or not (is_wanted or has_hooks):
            continue
        if has_hooks:
            attributes["_optfactory_is_watched"] = is_wanted
            continue
        new.append(path)
        norm.register_forward_pre_hook(_enter_norm)
        norm.register_forward_hook(_leave_norm, always_call=True)
        # A norm's own parameters are looked up in each pass, since sharding swaps them.
        stand_ins = [] if list(norm.parameters()) else deciding
        attributes.update(_optfactory_is_watched=is_wanted, _optfactory_stand_ins=stand_ins)
        attributes.update(
            _optfactory_is_held=False, _optfactory_rests=False, _optfactory_momentum=norm.momentum
        )
    return new


def hold_new_norms(model: nn.Module, owned: Set[Tensor]) -> None:
    if new := hold_statistics(model, owned, is_wanted=True):
        warn(
            f"freeze_norm_stats: {some(new)} were replaced after the build, and are held only from now on. "
            "Build the optimizer after convert_sync_batchnorm."
        )


def mark_frozen(model: nn.Module, frozen: Set[Tensor]) -> None:
    """Inside `all_stages_trainable`, the flags do not tell that a norm's parameters are `frozen`."""
    for path, norm in norms_with_statistics(model):
        if "_optfactory_rests" in vars(norm):
            live = {param for param in deciding_parameters(model, path) if param.requires_grad}
            vars(norm)["_optfactory_rests"] = _TrueButNotInACopy() if live and frozen >= live else False


def _enter_norm(norm: Any, inputs: object) -> None:
    # Weight averaging clears the statistics and the momentum, and then needs passes that measure them anew.
    is_being_measured = norm.momentum is None and norm._optfactory_momentum is not None
    if norm._optfactory_is_watched and norm.training and not is_being_measured:
        deciding = norm._optfactory_stand_ins or norm.parameters()
        norm.training = not norm._optfactory_rests and any(param.requires_grad for param in deciding)
        norm._optfactory_is_held = not norm.training


def _leave_norm(norm: Any, inputs: object, output: object) -> None:
    if norm._optfactory_is_held:
        norm.training, norm._optfactory_is_held = True, False


# A pickled model names its hooks, and `_pickles` knows where these two are.
_enter_norm.__module__ = _leave_norm.__module__ = "optfactory"
