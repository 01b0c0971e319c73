"""Give parameters, or rows of them, a share of their group's rate for one update.

No other code changes the groups in a step, and they are split only inside it. Schedulers, loggers and
checkpoints never see that, so the layout stays the same whatever is frozen, and a share multiplies any
scheduler's rate. Where a class cannot be given other rates, the distance that its weights move is scaled.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._checkpoint.live import options_of
from optfactory._plan.timeline import RowRun
from optfactory._step.control import Step
from optfactory._step.run import Run
from optfactory.optim._elementwise import ElementwiseOptimizer
from optfactory.optim._groups import algorithm_of, entries
from optfactory.optim._mixed import member_for
from optfactory.optim._moments import view_of_rows
from optfactory.optim._options import Group
from optfactory.optim._shards import local_values

_MEMBERS = ("params", "param_names")


class _Member(NamedTuple):
    name: str
    tensor: Tensor
    factor: float
    mesh: Hashable = None


class Scaler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._can_split: dict[str, bool] = {}

    @torch.no_grad()
    def apply(self, step: Step) -> None:
        split = [_parts(group, self._members(step, group)) for group in step.optimizer.param_groups]
        step.cleanup.enter_context(_in_place_of_groups(step.optimizer, split))

    def _members(self, step: Step, group: Group) -> list[_Member]:
        """What the class is to step in place of the group's parameters, each with the factor of its rate."""
        members, algorithm = [], member_for(step.optimizer, group)
        for name, param in zip(group.get("param_names", ()), group["params"], strict=False):
            factor, runs = step.scales.get(name, 1.0), step.rows.get(param)
            if runs and isinstance(algorithm, ElementwiseOptimizer) and algorithm._steps_rows_apart:
                views = step.cleanup.enter_context(_row_views(step.optimizer, algorithm, group, param, runs))
                members += [_Member(name, view, factor * share) for view, share in views]
                continue
            for start, stop, share in (run for run in runs or () if run[2] != 1):
                step.cleanup.enter_context(_distance_scaled(local_values(param.detach())[start:stop], share))
            if factor != 1 and not self._takes_rates(step, group):
                if param.grad is not None:
                    step.cleanup.enter_context(_distance_scaled(local_values(param.detach()), factor))
                factor = 1.0
            members.append(_Member(name, param, factor, step.meshes.get(param)))
        return members

    def _takes_rates(self, step: Step, group: Group) -> bool:
        run, name = self._run, algorithm_of(group, self._run.factories)
        if name not in self._can_split:
            self._can_split[name] = run.factories[name].takes_several_rates(
                options_of(run, group), in_a_new_group=True
            )
        if self._can_split[name] or group.get("lr") is None:
            return group.get("lr") is not None
        own = (entry for entry in entries(step.optimizer) if algorithm_of(entry.group, run.factories) == name)
        first = step.scales.get(group["param_names"][0], 1.0)
        return all(step.scales.get(entry.name, 1.0) == first for entry in own)


@contextmanager
def _distance_scaled(weights: Tensor, factor: float) -> Iterator[None]:
    start = weights.clone()
    try:
        yield
    finally:
        weights.copy_(start.lerp_(weights, factor) if factor else start)


@contextmanager
def _row_views(
    optimizer: Optimizer, algorithm: ElementwiseOptimizer, group: Group, param: Tensor, runs: Sequence[RowRun]
) -> Iterator[list[tuple[Tensor, float]]]:
    """Each run of rows that trains as a parameter of its own, in the memory of the whole and of its moments."""
    assert param.grad is not None
    state = algorithm._state_for_a_step(optimizer.state.get(param, {}), param, group)
    if state:
        optimizer.state[param] = state
    grad, views = local_values(param.grad).to_dense(), []
    for start, stop, factor in (run for run in runs if run[2]):
        view, moments = view_of_rows(param, state, start, stop)
        view.grad = grad[start:stop]
        optimizer.state[view] = state | moments
        views.append((view, factor))
    try:
        yield views
    finally:
        counts, *_ = [optimizer.state.pop(view) for view, _ in views]
        state.update({key: value for key, value in counts.items() if key not in moments})


def _parts(group: Group, members: Sequence[_Member]) -> list[Group]:
    """The members as one group for each factor and mesh, the fastest first."""
    is_as_it_was = len(members) == len(group["params"]) and all(
        member.tensor is param and member.factor == 1 and member.mesh is None
        for member, param in zip(members, group["params"], strict=True)
    )
    if is_as_it_was or not members:
        return [group]
    # What has no gradient goes with the first part, so that no part is made only to stand still.
    fastest = max([m for m in members if m.tensor.grad is not None] or members, key=lambda m: m.factor)
    alike: dict[tuple[float, Hashable], list[_Member]] = defaultdict(
        list, {(fastest.factor, fastest.mesh): []}
    )
    for member in members:
        like = fastest if member.tensor.grad is None else member
        alike[like.factor, like.mesh].append(member)
    options = {key: value for key, value in group.items() if key not in _MEMBERS}
    return [
        # A counter that is a tensor would otherwise be advanced once for each part.
        (copy.deepcopy(options) if number else options)
        | {
            "params": [m.tensor for m in part],
            "param_names": [m.name for m in part],
            "lr": group["lr"] * factor,
        }
        for number, ((factor, _), part) in enumerate(alike.items())
    ]


@contextmanager
def _in_place_of_groups(optimizer: Optimizer, split: Sequence[Sequence[Group]]) -> Iterator[None]:
    groups = optimizer.param_groups
    whole = list(groups)
    groups[:] = [part for parts in split for part in parts]
    try:
        yield
    finally:
        groups[:] = whole
        for group, (first, *_) in zip(whole, split, strict=True):
            # Some optimizers keep counters in their groups.
            group.update({key: value for key, value in first.items() if key not in (*_MEMBERS, "lr")})
