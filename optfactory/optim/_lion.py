"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optfactory.optim._arithmetic import Coefficients, Formula, lion
from optfactory.optim._codes import SIGNED, moment
from optfactory.optim._elementwise import ElementwiseOptimizer, Phase, descent
from optfactory.optim._options import (
    COMMON,
    FLAG,
    FRACTION,
    Allowed,
    Backend,
    Group,
    Rounding,
    State,
    StateDtype,
    or_tensor,
    pair,
)

LION = Formula(lion, (moment("exp_avg", SIGNED),), coefficients=5)


class BaseLion(ElementwiseOptimizer):
    """Moves each weight by `lr`, against the sign of a blend of its gradient and its moment."""

    _allowed: ClassVar[Mapping[str, Allowed]] = {**COMMON, "betas": pair(or_tensor(FRACTION))}

    def _formula(self, group: Group) -> Formula:
        return LION

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        return self._lion_coefficients(group)

    def _lion_coefficients(self, group: Group, scale: Phase = 1.0, clip: Phase = 1.0) -> Coefficients:
        beta1, beta2 = map(float, group["betas"])
        return (*self._keep_and_lr(group, scale), clip * descent(group), 1 - beta1, 1 - beta2)

    def _direction(self, group: Group, state: State, grad: Tensor, *moments: Tensor) -> Tensor:
        return moments[0].lerp(grad, 1 - float(group["betas"][0])).sign()


class _PlainLion(BaseLion):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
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
            weight_decay=weight_decay,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )


class DecoupledLionW(_PlainLion):
    """Lion whose weight decay follows the schedule but not the size of the learning rate.

    In a config it is `decoupled_lionw`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The weight of the moment in the update's direction, and the moment's own decay rate.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledLionW
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = DecoupledLionW([weight], lr=0.1, weight_decay=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.89
    """


class Lion(_PlainLion):
    """Lion as published: weight decay is multiplied by the learning rate.

    In a config it is `lion`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The weight of the moment in the update's direction, and the moment's own decay rate.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr`.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import Lion
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = Lion([weight], lr=0.1, weight_decay=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.899
    """

    decay = "scaled"


class DecoupledLionW_8bit(DecoupledLionW):
    """LionW with eight-bit state, under the name and with the arguments that llm-foundry once had for it."""

    _ignored = frozenset({"compress_state_dict", "error_correction", "_fused"})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        quantize: bool = True,
        *,
        maximize: bool = False,
        state_dtype: StateDtype | None = "int8",
        rounding: Rounding = "stochastic",
        backend: Backend = "auto",
    ) -> None:
        FLAG.check("quantize", quantize)
        super().__init__(
            params,
            lr,
            betas,
            weight_decay,
            maximize=maximize,
            state_dtype=None if state_dtype == "int8" and not quantize else state_dtype,
            rounding=rounding,
            backend=backend,
        )
