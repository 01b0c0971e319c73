"""The step of the optimizers whose update is one formula, applied to each element on its own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import NoneType
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor

from optfactory._problems import printable
from optfactory._timeline.timeline import RowRun
from optfactory.optim import _kernels
from optfactory.optim._arithmetic import Coefficients, Formula, Values
from optfactory.optim._base import BaseOptimizer, StateFields, Update
from optfactory.optim._batch import NOT_CONTIGUOUS, Batch, Job, assemble, sort_by_key
from optfactory.optim._blocks import CODE_DTYPES
from optfactory.optim._kernels.reference import widen
from optfactory.optim._memory import FREED, is_freed
from optfactory.optim._metrics import Metrics
from optfactory.optim._moments import by_moment, local_moment, moment_dtype, takes_codes
from optfactory.optim._options import Group, State
from optfactory.optim._shards import local_part

_GRAD, _REQUIRES_GRAD = operator.attrgetter("grad"), operator.attrgetter("requires_grad")

Phase: TypeAlias = Any
"""What may differ between a group's parameters in a step, such as `state["step"]`: one number for all, or an
array with one for each. Coefficients computed from an array are arrays too."""


class ElementwiseOptimizer(BaseOptimizer):
    """Sorts the parameters into batches, and hands each to a kernel with its formula's coefficients.

    A subclass names its formula, and computes the coefficients from a parameter group and a `Phase`.
    """

    _takes_sparse: ClassVar[bool] = False
    _is_elementwise = True

    _grad_factor: Tensor | None = None
    _rows: Mapping[Tensor, Sequence[RowRun]] = {}

    # What a subclass defines.

    def _formula(self, group: Group) -> Formula:
        raise NotImplementedError

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        raise NotImplementedError

    def _direction(self, group: Group, state: State, grad: Tensor, *moments: Tensor) -> Tensor:
        """The last update divided by `lr`, without weight decay, as estimated from the moments after that step."""
        raise NotImplementedError

    def _lr_scale(self, group: Group, state: State) -> float:
        """What the group's `lr` was multiplied by for this parameter in its last step."""
        return 1.0

    def _counts_steps(self, group: Group) -> bool:
        """Whether the algorithm itself needs `state["step"]`."""
        return False

    def _phases(self, batches: list[Batch]) -> list[list[float]]:
        """Each parameter's phase. Called once a step, after the step has been counted."""
        return [
            [state["step"] for state in batch.states]
            if self._counts_steps(batch.group)
            else [0] * len(batch.states)
            for batch in batches
        ]

    # State.

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        moments = self._moment_dtypes(group, param.dtype, self._is_coded(group) and takes_codes(param))
        counter = {"step": int} if self._has_counter(group, (param.dtype, *moments.values())) else {}
        return {**moments, **counter}

    def _is_coded(self, group: Group) -> bool:
        return group["state_dtype"] == "int8" and bool(self._formula(group).moments)

    def _moment_dtypes(self, group: Group, weight: torch.dtype, is_coded: bool) -> dict[str, torch.dtype]:
        return {key: moment_dtype(key, group, weight, is_coded) for key in self._formula(group).moments}

    def _has_counter(self, group: Group, dtypes: tuple[torch.dtype, ...]) -> bool:
        """Whether the state has `step`: the algorithm needs it, or it seeds stochastic rounding."""
        return self._counts_steps(group) or not {torch.bfloat16, *CODE_DTYPES}.isdisjoint(dtypes)

    # The step.

    @contextmanager
    def _adjusted(
        self, grad_factor: Tensor | None, rows: Mapping[Tensor, Sequence[RowRun]]
    ) -> Iterator[None]:
        """In this context, `step` multiplies the gradients by `grad_factor`, and scales the updates of `rows`."""
        self._grad_factor, self._rows = grad_factor, rows
        try:
            yield
        finally:
            del self._grad_factor, self._rows

    def _checked_update(self) -> Update:
        return functools.partial(self._apply, self._checked_batches())

    def _checked_batches(self) -> list[Batch]:
        batches = [batch for group in self.param_groups for batch in self._gather(group)]
        for batch in batches:
            batch.grad_factor = self._grad_factor
            for part in self._by_rows(batch):
                _kernels.choose(self.backend, part)  # Raises if the back end cannot take it.
        return batches

    def _gather(self, group: Group) -> list[Batch]:
        """Batch the group's trainable parameters that have a gradient, and create any state that they lack."""
        params, grads = list(group["params"]), list(map(_GRAD, group["params"]))
        if not all(map(_REQUIRES_GRAD, params)) or NoneType in map(type, grads):
            params = [param for param in params if param.requires_grad and param.grad is not None]
            grads = list(map(_GRAD, params))
        if self._takes_sparse:
            grads = [grad if grad.layout is torch.strided else grad.to_dense() for grad in grads]
        if not self._is_coded(group):
            return self._batches(group, params, grads, is_coded=False)
        kinds: dict[bool, tuple[list[Tensor], list[Tensor]]] = {True: ([], []), False: ([], [])}
        for param, grad in zip(params, grads, strict=True):
            its_params, its_grads = kinds[takes_codes(param)]
            its_params.append(param)
            its_grads.append(grad)
        return [batch for kind, members in kinds.items() for batch in self._batches(group, *members, kind)]

    def _batches(
        self, group: Group, params: list[Tensor], grads: list[Tensor], is_coded: bool
    ) -> list[Batch]:
        if not params:
            return []
        formula = self._formula(group)
        # Hashing a tensor is a slow Python call. With a single group, `self.state` is usually in order already.
        is_in_order = len(params) == len(self.state) and all(map(operator.is_, params, self.state))
        states: list[Any] = list(self.state.values()) if is_in_order else list(map(self.state.get, params))
        if not all(states):
            states = [
                state or self._complete_state(param, group)
                for param, state in zip(params, states, strict=True)
            ]
        try:
            whole = assemble(group, formula, params, grads, states, is_coded)
        except KeyError:  # The group has changed to a formula with more moments, or to or from codes.
            states = [self._complete_state(param, group) for param in params]
            whole = assemble(group, formula, params, grads, states, is_coded)
        whole.memory = _kernels.uniform_memory(self.backend, whole)
        if whole.memory is None and any(grad.layout is not torch.strided for grad in grads):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        batches = sort_by_key(whole) if whole.memory is None else [whole]
        recast = [batch for batch in batches if self._recast_state(batch)]
        return self._batches(group, params, grads, is_coded) if recast else batches

    def _recast_state(self, batch: Batch) -> bool:
        """Have the moments follow a model that was cast or moved, as in a load. Returns whether any changed."""
        _, weight, *moments = batch.key.dtypes
        is_cast = moments != [*self._moment_dtypes(batch.group, weight, bool(batch.scales)).values()]
        will_be_refused = self.backend == "fused" and batch.irregularity not in (None, NOT_CONTIGUOUS)
        is_moved = batch.irregularity and any(
            moment.device != batch.key.device for column in batch.columns[2:] for moment in column
        )
        if not is_moved and (will_be_refused or not is_cast):
            return False
        for param, state in zip(batch.params, batch.states, strict=True):
            self.state[param] = self._adopt_state(state, param, batch.group)
        return True

    def _by_rows(self, batch: Batch) -> Iterator[Batch]:
        """Split the batch into parts with one learning rate each, leaving out frozen rows."""
        if not self._rows:
            yield batch
            return
        for key, part in batch.split(id(param) if param in self._rows else None for param in batch.params):
            if key is None:
                yield part
                continue
            for start, stop, scale in self._rows[part.params[0]]:
                if scale and start < stop:
                    rows = part.rows(start, stop)
                    rows.group = batch.group | {"lr": batch.group["lr"] * scale}
                    yield rows

    def _count_step(self, batches: list[Batch]) -> None:
        for batch in batches:
            if self._has_counter(batch.group, batch.key.dtypes[1:]):
                for state in batch.states:
                    state["step"] = state.get("step", 0) + 1

    def _apply(self, batches: list[Batch]) -> None:
        """Counts and norms are those of whole parameters. Only the update itself is cut into rows."""
        self._count_step(batches)
        jobs: list[Job] = []
        for batch, phases in zip(batches, self._phases(batches), strict=True):
            phase_of = dict(zip(batch.params, phases, strict=True)) if self._rows else {}
            for part in self._by_rows(batch):
                own = [phase_of[param] for param in part.params] if phase_of else phases
                phase = own[0] if len(set(own)) == 1 else np.array(own, np.float64)
                jobs.append((part, self._coefficients(part.group, phase)))
        _kernels.update(self.backend, jobs)

    # Composer's OptimizerMonitor.

    @torch.no_grad()
    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        """Add the norms of a parameter, its gradient, its moment and its last update."""
        group, state = self._group_of(param), self.state.get(param, {})
        if (
            group is None
            or param.grad is None
            or not by_moment(state).keys() >= set(self._formula(group).moments)
        ):
            return optimizer_metrics
        if any(
            is_freed(value) for value in (param, param.grad, *state.values()) if isinstance(value, Tensor)
        ):
            raise RuntimeError(f"{printable(name)} {FREED}")
        grad, weight, *moments = self._local_values(param, group, state)
        keep, lr = self._keep_and_lr(group, self._lr_scale(group, state))
        update = lr * self._direction(group, state, grad * descent(group), *moments) + (1 - keep) * weight
        measured = {"grad": grad, "param": weight, "update": update}
        if moments:
            measured["moment"] = moments[0]
        for kind, tensor in measured.items():
            optimizer_metrics[f"l2_norm/{kind}/{name}"] = torch.linalg.vector_norm(tensor)
        return optimizer_metrics

    def _local_values(self, param: Tensor, group: Group, state: State) -> Values:
        """This rank's gradient, weight and moments."""
        assert param.grad is not None
        moments = (local_moment(state, key) for key in self._formula(group).moments)
        return widen([local_part(param.grad, param), local_part(param, param), *moments])


def descent(group: Group) -> float:
    """The gradient's sign: -1 under `maximize`, else 1."""
    return -1.0 if group.get("maximize") else 1.0
