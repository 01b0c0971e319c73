"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optfactory.optim._arithmetic import Coefficients, Formula, adam, adam_direction, amsgrad
from optfactory.optim._codes import SIGNED, SQUARE, moment
from optfactory.optim._elementwise import ElementwiseOptimizer, Phase, descent
from optfactory.optim._options import (
    COMMON,
    FLAG,
    NON_NEGATIVE,
    PROPER_FRACTION,
    Allowed,
    Backend,
    Group,
    Rounding,
    State,
    StateDtype,
    or_tensor,
    pair,
)

ADAM = Formula(adam, (moment("exp_avg", SIGNED), moment("exp_avg_sq", SQUARE)), coefficients=10)
AMSGRAD = Formula(amsgrad, (*ADAM.moments, moment("max_exp_avg_sq", SQUARE)), coefficients=10)


class DecoupledAdamW(ElementwiseOptimizer):
    """AdamW whose weight decay follows the schedule but not the size of the learning rate."""

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **COMMON,
        "betas": pair(or_tensor(PROPER_FRACTION)),
        "eps": NON_NEGATIVE,
        "amsgrad": FLAG,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-5,
        amsgrad: bool = False,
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
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def _formula(self, group: Group) -> Formula:
        return AMSGRAD if group["amsgrad"] else ADAM

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        beta1, beta2 = map(float, group["betas"])
        return (
            *self._keep_and_lr(group),
            descent(group),
            beta1,
            1 - beta1,
            beta2,
            1 - beta2,
            *_corrections(group, phase),
        )

    def _direction(self, group: Group, state: State, grad: Tensor, *moments: Tensor) -> Tensor:
        return adam_direction(moments[0], moments[-1], *_corrections(group, max(state["step"], 1)))


def _corrections(group: Group, step: Phase) -> tuple[float, float, float]:
    """The bias corrections of `exp_avg` and of `sqrt(exp_avg_sq)`, as multipliers, and `eps`."""
    beta1, beta2 = map(float, group["betas"])
    # Unlike np.power, np.float_power matches Python's ** bit for bit on every CPU.
    bias1, bias2 = 1 - np.float_power(beta1, step), 1 - np.float_power(beta2, step)
    return 1 / bias1, 1 / np.sqrt(bias2), group["eps"]
