"""Trials that compare two runs of a class, to find out how its step behaves."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from optfactory._algorithms.trial import Trial, small_tensor
from optfactory.optim._options import Group
from optfactory.optim._schema import leaves


def slows_down(trial: Trial, first_group: int, at_step: int, adds_a_group: bool = False) -> bool:
    """Whether the last group moves otherwise if the groups from `first_group` on get a lower `lr`."""

    def last_weight(factor: float, adds_a_group: bool) -> Tensor | None:
        def change_groups(step: int, groups: list[Group]) -> None:
            if step == at_step:
                if adds_a_group:
                    groups.append(groups[-1] | {"params": [small_tensor(2, torch.float64).requires_grad_()]})
                for group in groups[first_group:]:
                    group["lr"] = group["lr"] * factor

        with suppress(Exception):
            weights = [small_tensor(2, torch.float64) for _ in range(2)]
            weight: Tensor = trial.run(weights, [1.0] * 3, change_groups).param_groups[-1]["params"][0]
            return weight
        return None

    if (usual := last_weight(1.0, adds_a_group)) is None:
        return not adds_a_group or last_weight(1.0, adds_a_group=False) is None
    slowed = last_weight(1e-3, adds_a_group)
    return slowed is not None and (not torch.equal(usual, slowed) or not usual.any())


def is_elementwise(trial: Trial) -> bool:
    """Whether two matrices move as they do when joined, cut elsewhere and given to two optimizers."""
    generator = torch.Generator().manual_seed(0)
    # The first row is the weights, and the others are gradients. The two matrices differ in scale.
    values = torch.randn(5, 48, generator=generator, dtype=torch.float32, device="cpu")
    values[:, :24] *= 8
    try:
        expected = _moves(trial, [values[:, :24].reshape(-1, 6, 4), values[:, 24:].reshape(-1, 3, 8)])
    except Exception:
        return True
    try:
        found = torch.cat([_moves(trial, [part]) for part in values.tensor_split([16], 1)])
    except Exception:
        return False
    # A small rate moves a weight by only a few units in its last place.
    slack = 1e-3 * expected.abs().max() + 4 * torch.finfo(torch.float32).eps * values[0].abs()
    return not ((found - expected).abs() > slack).any()


def _moves(trial: Trial, series: Sequence[Tensor]) -> Tensor:
    def raise_rates(step: int, groups: list[Group]) -> None:
        for group in groups:
            if step == 0 and group.get("lr") is not None and group["lr"] < 1e-2:
                group["lr"] = 1e-2  # So that the differences stand out from rounding.

    weights, *gradients = ([tensor.clone() for tensor in row] for row in zip(*series, strict=True))
    trial.run(weights, gradients, raise_rates)
    return torch.cat(
        [(weight.detach() - start[0]).flatten() for weight, start in zip(weights, series, strict=True)]
    )


def steps_in_parts(trial: Trial) -> bool:
    """Whether a step ends the same if each parameter gets a call of its own. False where no trial can show it."""

    def outcome(in_parts: bool) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        weights, *steps = (
            [
                torch.randn(4, 6, generator=generator, dtype=torch.float32, device="cpu") * size
                for size in (8, 1, 3)
            ]
            for _ in range(9)
        )
        optimizer = trial.run([weights[:2], weights[2]], steps, in_parts=in_parts)
        # What a class gathers over all parameters may reach the weights only after many steps.
        shared = [value for key, value in optimizer.state.items() if not isinstance(key, Tensor)]
        found = leaves([weights, optimizer.param_groups, shared, [*vars(optimizer).values()]])
        numbers = [value for value in found if isinstance(value, int | float | Tensor)]
        return sorted(repr(value.tolist() if isinstance(value, Tensor) else value) for value in numbers)

    with suppress(Exception):
        return outcome(in_parts=True) == outcome(in_parts=False)
    return False
