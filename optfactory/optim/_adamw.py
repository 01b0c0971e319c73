"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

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


_OFF = Allowed("false on our kernels", lambda value: value is False)


class BaseAdamW(ElementwiseOptimizer):
    """Moves each weight by the running mean of its gradient, divided by the root of that of its square."""

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **COMMON,
        "betas": pair(or_tensor(PROPER_FRACTION)),
        "eps": NON_NEGATIVE,
        "amsgrad": FLAG,
    }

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


class DecoupledAdamW(BaseAdamW):
    """AdamW whose weight decay follows the schedule but not the size of the learning rate.

    In a config it is `decoupled_adamw`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledAdamW
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = DecoupledAdamW([weight], lr=0.1, weight_decay=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.89
    """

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


class AdamW(BaseAdamW):
    """torch's AdamW, with stochastic rounding for bfloat16 weights and a choice of the state's dtype.

    The defaults, the decay and the float32 checkpoints are those of `torch.optim.AdamW`. In a config it is `adamw`
    with any of `rounding`, `state_dtype` and `backend`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr`.
        amsgrad: Divide by the largest second moment so far.
        foreach: Accepted and ignored, since `backend` chooses the kernel.
        fused: Accepted and ignored too.
        capturable: Must be False.
        differentiable: Must be False.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import AdamW
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.899
    """

    decay = "scaled"

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **BaseAdamW._allowed,
        "capturable": _OFF,
        "differentiable": _OFF,
    }
    _listed_when_set = frozenset()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,  # torch's groups have it, and so its sharded checkpoints need it.
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def state_dict(self) -> StateDict:
        """As torch's class has it, with each `step` in a tensor."""
        with self.register_state_dict_post_hook(_steps_as_tensors, prepend=True):
            return super().state_dict()


def _steps_as_tensors(_: Optimizer, saved: StateDict) -> None:
    for key, state in saved["state"].items():
        if isinstance(state, dict) and isinstance(state.get("step"), int):
            saved["state"][key] = state | {
                "step": torch.tensor(state["step"], dtype=torch.float32, device="cpu")
            }


def _corrections(group: Group, step: Phase) -> tuple[float, float, float]:
    """The bias corrections of `exp_avg` and of `sqrt(exp_avg_sq)`, as multipliers, and `eps`."""
    beta1, beta2 = map(float, group["betas"])
    # Unlike np.power, np.float_power matches Python's ** bit for bit on every CPU.
    bias1, bias2 = 1 - np.float_power(beta1, step), 1 - np.float_power(beta2, step)
    return 1 / bias1, 1 / np.sqrt(bias2), group["eps"]
