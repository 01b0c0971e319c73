"""`freeze_norm_stats`: have a norm keep and use its running statistics for as long as it is frozen.

Two hooks on the norm look at its parameters' flags in each forward pass. So it follows the stages with no
link to the optimizer, and so does a copy of the model.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from torch import Tensor, nn

from optfactory._model.traits import deciding_parameters, norms_with_statistics


def hold_statistics(model: nn.Module, owned: Set[Tensor], is_wanted: bool) -> None:
    for path, norm in norms_with_statistics(model):
        deciding, attributes = deciding_parameters(model, path), vars(norm)
        has_hooks = "_optfactory_is_watched" in attributes
        if not deciding or not owned >= set(deciding) or not (is_wanted or has_hooks):
            continue
        if not has_hooks:
            norm.register_forward_pre_hook(_enter_norm)
            norm.register_forward_hook(_leave_norm, always_call=True)
        # A norm's own parameters are looked up in each pass, since sharding swaps them.
        stand_ins = [] if list(norm.parameters()) else deciding
        attributes.update(
            _optfactory_is_watched=is_wanted, _optfactory_stand_ins=stand_ins, _optfactory_is_held=False
        )


def _enter_norm(norm: Any, inputs: object) -> None:
    if norm._optfactory_is_watched and norm.training:
        norm.training = any(param.requires_grad for param in norm._optfactory_stand_ins or norm.parameters())
        norm._optfactory_is_held = not norm.training


def _leave_norm(norm: Any, inputs: object, output: object) -> None:
    if norm._optfactory_is_held:
        norm.training, norm._optfactory_is_held = True, False


# A pickled model names its hooks, and `_pickles` knows where these two are.
_enter_norm.__module__ = _leave_norm.__module__ = "optfactory"
