"""Notice torch's classes on bfloat16 weights, at a rate whose updates rounding to the nearest value takes back."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from optfactory._algorithms.traits import is_torchs
from optfactory._audits.audit import Audit, Finding, View
from optfactory.optim._batch import PLAIN
from optfactory.optim._memory import is_freed
from optfactory.optim._options import Group
from optfactory.optim._shards import local_values

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256
_HELD_STILL = 1e-9
"""A lower rate comes from a scale that is meant to hold the weights."""
_FIND_THEIR_OWN_RATE = ("Adadelta", "LBFGS", "Rprop")
_WITH_ROUNDING = {"SGD": "decoupled_sgdw", "Muon": "decoupled_muon"}
_DECAY_OF = {
    "adamw": "not added to the gradient",
    **dict.fromkeys(_WITH_ROUNDING.values(), "not multiplied by lr, so write the product of the two"),
}


class _Stepped(NamedTuple):
    param: Tensor
    group: Group
    class_name: str
    rate: float


class _Sample(NamedTuple):
    stepped: _Stepped
    pair: Tensor
    """A row of some weights, and one of their gradients."""
    stands_for: float
    """So many elements."""


class RoundingAudit(Audit):
    """It judges the tensors in the groups, so a trainer's float32 master weights pass."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []

    def is_due(self, age: int) -> bool:
        return age == 0

    def look(self, view: View) -> Iterator[Finding]:
        self._samples = []
        return iter(())

    def look_at_gradients(self, view: View) -> None:
        self._samples += _sample_by_size(list(_stepped_in_bfloat16(view)))

    def look_after_step(self, view: View) -> Iterator[Finding]:
        samples, self._samples = self._samples, []
        if not samples:
            return
        on_host = torch.cat([sample.pair.to(samples[0].pair.device) for sample in samples], 1).cpu().float()
        lost = moving = 0.0
        for sample, (weights, grads) in zip(
            samples, on_host.split([sample.pair.shape[1] for sample in samples], 1), strict=True
        ):
            is_lost = (
                weights.abs() + _usual_move(sample.stepped, weights, grads)
            ).bfloat16() == weights.abs()
            each = sample.stands_for / len(weights)
            lost, moving = (
                lost + each * int((is_lost & (grads != 0)).sum()),
                moving + each * int((grads != 0).sum()),
            )
        if lost > moving / 2:
            fastest = max((sample.stepped for sample in samples), key=lambda stepped: stepped.rate)
            name = _WITH_ROUNDING.get(fastest.class_name, "adamw")
            change = "Set" if fastest.class_name == "AdamW" else f"Use {name} with"
            has_other_decay = fastest.class_name != "AdamW" and fastest.group.get("weight_decay")
            decay = f" (its weight_decay is {_DECAY_OF[name]})" if has_other_decay else ""
            yield Finding(
                "rounding",
                f"torch's {fastest.class_name} steps bfloat16 weights at a rate of {fastest.rate:.3g}, where rounding "
                f"takes back the update of about {lost / moving:.0%} of them, so the model will learn little. "
                f"{change} rounding: stochastic{decay}, or load the model in float32.",
            )


def _stepped_in_bfloat16(view: View) -> Iterator[_Stepped]:
    scale = view.setup.timeline.at(view.progress, view.setup.length).scale
    for group in view.optimizer.param_groups:
        params = [p for p in group["params"] if p.dtype == torch.bfloat16 and p.grad is not None]
        cls = view.setup.algorithms.planned_traits(group).cls if params else object
        if not is_torchs(cls) or cls.__name__ in _FIND_THEIR_OWN_RATE:
            continue
        # A warm-up has not reached the rate that counts.
        rates = [float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr")]
        rate = scale * max(*rates, view.setup.base_rates.get(group.get("name", ""), 0))
        for param in params if rate > _HELD_STILL else ():
            weight, grad = local_values(param.detach()), local_values(param.grad)
            if weight.shape == grad.shape and _is_readable(weight) and _is_readable(grad):
                yield _Stepped(param, group, cls.__name__, rate)


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_meta
    return is_plain and tensor.numel() > 0 and not is_freed(tensor)


def _sample_by_size(tensors: Sequence[_Stepped]) -> Iterator[_Sample]:
    """A few, evenly spaced over all elements."""
    ends = list(accumulate(local_values(stepped.param).numel() for stepped in tensors))
    shares = [(number + 0.5) / _SAMPLED_TENSORS for number in range(_SAMPLED_TENSORS if tensors else 0)]
    for at, times in Counter(bisect.bisect(ends, share * ends[-1]) for share in shares).items():
        param = tensors[at].param
        assert param.grad is not None
        weight, grad = local_values(param.detach()), local_values(param.grad)
        stride = weight.numel() // _SAMPLED_ELEMENTS | 1  # An odd one meets every column.
        pair = torch.stack([tensor.flatten()[::stride].bfloat16() for tensor in (weight, grad)])
        yield _Sample(tensors[at], pair, times * ends[-1] / _SAMPLED_TENSORS)


def _usual_move(stepped: _Stepped, weights: Tensor, grads: Tensor) -> Tensor | float:
    """How far a step moves these weights before rounding, if their gradients keep their direction."""
    rate, group = stepped.rate, stepped.group
    match stepped.class_name:
        case "SGD" | "ASGD":
            return rate * grads.abs() / max(1 - group.get("momentum", 0), 1e-3)
        case "Adafactor":
            return rate * weights.square().mean().sqrt().clamp(min=group["eps"][1])
        case "Muon":
            return rate * (
                0.2 if group["adjust_lr_fn"] == "match_rms_adamw" else 1 / math.sqrt(stepped.param.shape[1])
            )
    return rate
