"""Give parameters a share of their group's rate for one update. No other code changes the groups in a step.

Groups are split only inside `step()`. Schedulers, loggers and checkpoints never see it, so the layout stays
the same whatever is frozen, and the share multiplies any scheduler's rate.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.optim import Optimizer

from optfactory._checkpoint.live import options_of
from optfactory._step.run import Run
from optfactory.optim._groups import algorithm_of, entries
from optfactory.optim._options import Group

_MEMBERS = ("params", "param_names")


class Scaler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._can_split: dict[str, bool] = {}

    def apply(self, optimizer: Optimizer, scales: Mapping[str, float], cleanup: ExitStack) -> None:
        """Scale the rates where the class allows that. Elsewhere, scale the distance that the weights move."""
        by_rate: dict[str, float] = {}
        by_distance: dict[Tensor, float] = {}
        for group in optimizer.param_groups:
            factors = {name: scales[name] for name in group["param_names"] if name in scales}
            if factors and self._takes_rates(optimizer, group, scales):
                by_rate |= factors
            else:
                pairs = zip(group["param_names"], group["params"], strict=True)
                by_distance |= {
                    p: factors[name] for name, p in pairs if name in factors and p.grad is not None
                }
        cleanup.enter_context(_scaled_distances(by_distance))
        cleanup.enter_context(_scaled_rates(optimizer, by_rate))

    def _takes_rates(self, optimizer: Optimizer, group: Group, scales: Mapping[str, float]) -> bool:
        run, name = self._run, algorithm_of(group, self._run.factories)
        if name not in self._can_split:
            self._can_split[name] = run.factories[name].takes_several_rates(
                options_of(run, group), in_a_new_group=True
            )
        if self._can_split[name]:
            return True
        own = (entry for entry in entries(optimizer) if algorithm_of(entry.group, run.factories) == name)
        return len({scales.get(entry.name, 1.0) for entry in own}) == 1


@contextmanager
def _scaled_distances(factors: Mapping[Tensor, float]) -> Iterator[None]:
    starts = {param: param.detach().clone() for param in factors}
    try:
        yield
    finally:
        for param, start in starts.items():
            param.detach().copy_(start.lerp_(param.detach(), factors[param]))


@contextmanager
def _scaled_rates(optimizer: Optimizer, scales: Mapping[str, float]) -> Iterator[None]:
    groups = optimizer.param_groups
    whole = list(groups)
    split = [_parts(group, scales) for group in whole]
    groups[:] = [part for parts in split for part in parts]
    try:
        yield
    finally:
        groups[:] = whole
        for group, (first, *_) in zip(whole, split, strict=True):
            # Some optimizers keep counters in their groups.
            group.update({key: value for key, value in first.items() if key not in (*_MEMBERS, "lr")})


def _parts(group: Group, scales: Mapping[str, float]) -> list[Group]:
    """The group's parameters by their factor, the least changed first."""
    if group.get("lr") is None or scales.keys().isdisjoint(group["param_names"]):
        return [group]
    factors = [scales.get(name, 1.0) for name in group["param_names"]]
    # What has no gradient goes with the first part, so that no part is made only to stand still.
    moving = [
        factor for factor, param in zip(factors, group["params"], strict=True) if param.grad is not None
    ]
    rows: dict[float, list[int]] = defaultdict(list, {max(moving or factors): []})
    for at, (factor, param) in enumerate(zip(factors, group["params"], strict=True)):
        rows[next(iter(rows)) if param.grad is None else factor].append(at)
    options = {key: value for key, value in group.items() if key not in _MEMBERS}
    return [
        # A counter that is a tensor would otherwise be advanced once for each part.
        (copy.deepcopy(options) if number else options)
        | {key: [group[key][at] for at in chosen] for key in _MEMBERS}
        | {"lr": group["lr"] * factor}
        for number, (factor, chosen) in enumerate(rows.items())
    ]
