"""Refuse at build time what this machine's devices cannot do. A plan may be made on another machine."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from optfactory._plan.decisions import Decisions
from optfactory._problems import some
from optfactory.optim._base import has_known_state


def check_capturable(decisions: Decisions, params: Mapping[int, nn.Parameter]) -> None:
    """torch would raise only in the first step. Where there is a GPU, a trainer may still move the model there."""
    for group in decisions.groups:
        settings = group.settings
        if not (settings.given.get("capturable") and has_known_state(settings.algorithm.cls)):
            continue
        names = [
            decisions.inventory.params[at].name for at in group.members if at in params and params[at].is_cpu
        ]
        if names and not torch.accelerator.is_available():
            raise settings.places["capturable"].error(
                f"capturable is for CUDA graphs, but this machine has no GPU to move {some(names, 2)} to.",
                "Remove it.",
            )
