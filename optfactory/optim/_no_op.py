"""The optimizer for runs that train nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optfactory.optim._base import BaseOptimizer, StateFields
from optfactory.optim._metrics import Metrics
from optfactory.optim._options import Allowed, Group


class NoOp(BaseOptimizer):
    """Changes no weight and keeps no state, for a trainer that must have an optimizer.

    In a config it is `no_op`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.

    Example:
        >>> import torch
        >>> from optfactory.optim import NoOp
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = NoOp([weight])
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        1.0
    """

    decay = None
    _is_elementwise = True
    _allowed: ClassVar[Mapping[str, Allowed]] = {}

    def __init__(self, params: ParamsT) -> None:
        super().__init__(params, "auto", lr=0.0)  # Schedulers expect an lr.

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        return {}

    def _update(self) -> None:
        pass

    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        return optimizer_metrics
