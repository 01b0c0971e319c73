"""What the driver remembers of a step in which some parameters move before `step()` is called."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optfactory._audits.audit import Finding
from optfactory._controls.control import Control
from optfactory._problems import some
from optfactory.optim._groups import entries
from optfactory.optim._parts import StepInParts


class BegunStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self.kept: dict[Control, Any] = {}
        self._parts, self._rates = StepInParts(optimizer), _rates(optimizer)

    def only(self, optimizer: Optimizer, params: Sequence[Tensor]) -> AbstractContextManager[None]:
        """A block in which the groups hold just these parameters. Raises if one has moved in this step already."""
        if moved := set(self._parts.already_stepped(params)):
            names = [name for name, param, _ in entries(optimizer) if param in moved]
            raise RuntimeError(
                f"step_in_backward: {some(names)} got a second gradient before step(), and would move twice. "
                "Call step() after each backward(), also after one that raised. To accumulate gradients, remove "
                "step_in_backward. If a layer is used more than once under activation checkpointing, pass "
                "use_reentrant=False."
            )
        return self._parts.only(optimizer, params)

    def finish(self, optimizer: Optimizer) -> list[Finding]:
        has_late_rates = self._rates != _rates(optimizer)[: len(self._rates)]
        self._parts.finish(optimizer)
        message = (
            "step_in_backward: the learning rate was changed between backward() and step(), when the weights had "
            "already moved. Set it before backward()."
        )
        return [Finding("late rates", message)] if has_late_rates else []


def _rates(optimizer: Optimizer) -> list[object]:
    """Reading a rate that is a tensor could wait for the device."""
    return [lr for group in optimizer.param_groups if not isinstance(lr := group.get("lr"), Tensor)]
