"""SGD with momentum and decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optfactory.optim._arithmetic import Coefficients, Formula, heavy_ball, nesterov, sgd
from optfactory.optim._codes import LINEAR, moment
from optfactory.optim._elementwise import ElementwiseOptimizer, Phase, descent
from optfactory.optim._options import (
    COMMON,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    Allowed,
    Backend,
    Group,
    Rounding,
    State,
    StateDtype,
)

SGD = Formula(sgd, (), coefficients=3)
HEAVY_BALL = Formula(heavy_ball, (moment("momentum_buffer", LINEAR),), coefficients=5)
NESTEROV = Formula(nesterov, HEAVY_BALL.moments, coefficients=5)


class DecoupledSGDW(ElementwiseOptimizer):
    """SGD whose weight decay follows the schedule but not the size of the learning rate.

    In a config it is `decoupled_sgdw`. It takes sparse gradients, and makes them dense.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        momentum: The factor by which the momentum buffer is multiplied in each step.
        dampening: The gradient is multiplied by `1 - dampening` before it is added to the buffer.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        nesterov: Use Nesterov momentum.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledSGDW
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = DecoupledSGDW([weight], lr=0.1, weight_decay=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.89
    """

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **COMMON,
        "momentum": NON_NEGATIVE,
        "dampening": FRACTION,
        "nesterov": FLAG,
    }
    _takes_sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        state_dtype: StateDtype | None = None,
        rounding: Rounding = "stochastic",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            params,
            backend,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def _check(self, options: Group) -> None:
        super()._check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    def _formula(self, group: Group) -> Formula:
        if not group["momentum"]:
            return SGD
        return NESTEROV if group["nesterov"] else HEAVY_BALL

    def _counts_steps(self, group: Group) -> bool:
        return bool(group["momentum"] and group["dampening"])

    def _upgrade_state(self, state: State) -> State:
        state = super()._upgrade_state(state)
        # Composer saves no step. There, having a momentum_buffer means that the first step is over.
        return {"step": 1} | state if state and any(map(self._counts_steps, self.param_groups)) else state

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        keep, lr = self._keep_and_lr(group)
        if not group["momentum"]:
            return keep, lr, descent(group)
        # As in torch, the first gradient counts in full.
        dampening: Phase = np.where(phase == 1, 0.0, group["dampening"])[()]
        return keep, lr, descent(group), group["momentum"], 1 - dampening

    def _direction(self, group: Group, state: State, grad: Tensor, *moments: Tensor) -> Tensor:
        if not moments:
            return grad
        return grad.add(moments[0], alpha=group["momentum"]) if group["nesterov"] else moments[0]
