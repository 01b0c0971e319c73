"""Two Lions that track a norm for each parameter, and damp its update when that norm spikes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optfactory._runtime.ranks import sum_over_shards
from optfactory.optim import _kernels
from optfactory.optim._arithmetic import Coefficients, Formula, gradient, next_moment
from optfactory.optim._base import StateFields
from optfactory.optim._batch import Batch
from optfactory.optim._elementwise import Phase
from optfactory.optim._lion import LION, BaseLion
from optfactory.optim._metrics import Metrics
from optfactory.optim._options import (
    COUNT,
    FRACTION,
    POSITIVE,
    Allowed,
    Backend,
    Group,
    Rounding,
    State,
    StateDtype,
)

DELAY = 500
"""Spikes come in bursts, so a norm is compared with the 500 that came before the latest 500."""


class _NormTrackingLion(BaseLion):
    """Keeps each parameter's latest norms in `state[_tracker]`, oldest first."""

    _allowed: ClassVar[Mapping[str, Allowed]] = {**BaseLion._allowed, "outlier_threshold": POSITIVE}
    _tracker: ClassVar[str]
    _is_elementwise = False

    def _react(self, group: Group, state: State, norm: float, limit: float) -> float:
        """Record whether `norm` is above `limit`, and return the parameter's `Phase`: its scale or its clipping."""
        raise NotImplementedError

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        return {**super()._state_fields(group, param), self._tracker: list}

    def _upgrade_state(self, state: State) -> State:
        state = super()._upgrade_state(state)
        tracker: Any = state.get(self._tracker)
        if hasattr(tracker, "delayed_moving_average"):  # llm-foundry's OutlierDetector
            state[self._tracker] = [*tracker.delayed_moving_average, *tracker.intermediate_data_queue]
        return state

    def _phases(self, batches: list[Batch]) -> list[list[float]]:
        jobs = [(batch, self._lion_coefficients(batch.group)) for batch in batches]
        local = _kernels.squared_norms(self.backend, jobs)
        # Reduce over all parameters so that ranks agree: a rank with an empty shard may have no gradient.
        params = [param for group in self.param_groups for param in group["params"]]
        sums = torch.tensor([local.get(param, 0.0) for param in params], dtype=torch.float64, device="cpu")
        squares = dict(zip(params, sum_over_shards(sums, params).tolist(), strict=True))
        return [
            [
                self._observe(batch.group, state, math.sqrt(squares[param]))
                for param, state in zip(batch.params, batch.states, strict=True)
            ]
            for batch in batches
        ]

    def _observe(self, group: Group, state: State, norm: float) -> float:
        # A new list, since a snapshot that copies only tensors may hold the old one.
        norms = state[self._tracker] = state[self._tracker][1 - 2 * DELAY :]
        norms.append(norm)
        usual = len(norms) - DELAY
        limit = group["outlier_threshold"] * (sum(islice(norms, usual)) / usual) if usual > 0 else math.inf
        return self._react(group, state, norm, limit)


class DecoupledAdaLRLion(_NormTrackingLion):
    """LionW that lowers a parameter's learning rate for `timeout` steps after each spike in its moment's norm.

    In a config it is `adalr_lion`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The weight of the moment in the update's direction, and the moment's own decay rate.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        outlier_threshold: A norm is an outlier above this many times its mean of 500 to 999 steps ago.
        timeout: For how many steps an outlier counts.
        lr_penalty: The learning rate is multiplied by this for each outlier that counts.
        min_scale: The lowest that the product of those factors may be.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledAdaLRLion
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = DecoupledAdaLRLion([weight], lr=0.1, timeout=50)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.9
    """

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **_NormTrackingLion._allowed,
        "timeout": COUNT,
        "lr_penalty": FRACTION,
        "min_scale": FRACTION,
    }
    _tracker = "moment_tracker"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        outlier_threshold: float = 10.0,
        timeout: int = 100,
        lr_penalty: float = 0.707,
        min_scale: float = 1e-4,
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
            outlier_threshold=outlier_threshold,
            timeout=timeout,
            lr_penalty=lr_penalty,
            min_scale=min_scale,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def _formula(self, group: Group) -> Formula:
        return LION._replace(measure=next_moment)

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        return {**super()._state_fields(group, param), "outlier_timestamp": list}

    def _react(self, group: Group, state: State, norm: float, limit: float) -> float:
        now = state["step"] - 1
        recent = [then for then in state["outlier_timestamp"] if now - then <= group["timeout"]]
        state["outlier_timestamp"] = [*recent, now] if norm > limit else recent
        return self._lr_scale(group, state)

    def _lr_scale(self, group: Group, state: State) -> float:
        return float(max(group["min_scale"], group["lr_penalty"] ** len(state["outlier_timestamp"])))

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        return self._lion_coefficients(group, scale=phase)

    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        if (state := self.state.get(param)) and (group := self._group_of(param)):
            lr = float(group["lr"]) * self._lr_scale(group, state)
            optimizer_metrics[f"layerwise_lr/{name}"] = torch.tensor(lr)
        return super().report_per_parameter_metrics(param, name, optimizer_metrics)


class DecoupledClipLion(_NormTrackingLion):
    """LionW that clips a parameter's gradient when its norm is `outlier_threshold` times the usual.

    In a config it is `clip_lion`. `.grad` itself is not changed.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: The weight of the moment in the update's direction, and the moment's own decay rate.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        outlier_threshold: A norm is an outlier above this many times its mean of 500 to 999 steps ago.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledClipLion
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = DecoupledClipLion([weight], lr=0.1, outlier_threshold=3)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0].item(), 4)
        0.9
    """

    _tracker = "grad_tracker"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        outlier_threshold: float = 5.0,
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
            outlier_threshold=outlier_threshold,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def _formula(self, group: Group) -> Formula:
        return LION._replace(measure=gradient)

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        return {**super()._state_fields(group, param), "clipped_batches": int}

    def _upgrade_state(self, state: State) -> State:
        counts = {key: int(value) for key, value in state.items() if key == "clipped_batches"}
        return super()._upgrade_state(state | counts)

    def _react(self, group: Group, state: State, norm: float, limit: float) -> float:
        state["clipped_batches"] += norm > limit
        return limit / norm if norm > limit else 1.0

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        return self._lion_coefficients(group, clip=phase)

    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        if state := self.state.get(param):
            optimizer_metrics[f"clipped_batches/{name}"] = torch.tensor(float(state["clipped_batches"]))
        return super().report_per_parameter_metrics(param, name, optimizer_metrics)
