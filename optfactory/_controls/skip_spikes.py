"""`skip_spikes`: skip a step whose gradients' norm is far above the recent ones."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence

from optfactory._controls.control import Control, SkipStep, Step
from optfactory._runtime.needs import Capability
from optfactory._runtime.ranks import all_reduce, is_distributed
from optfactory.optim._schema import Schema

_ROUNDING = 1e-5
"""Norms that differ by no larger a share are equal, also where the recent ones do not vary at all."""


class SpikeGuard(Control):
    needs = frozenset({Capability.GLOBAL_NORM, Capability.ONE_CALL_A_STEP, Capability.UNCLIPPED_GRADIENTS})
    schema = Schema({"norms": list, "trained": int})
    counts_steps = may_skip = True

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return  # L-BFGS has moved the weights by now.
        if getattr(step.optimizer, "found_inf", None):
            raise SkipStep  # GradScaler leaves the skipping to a fused optimizer.
        window, trained = self.value["window"], _fingerprint(step)
        recent = self.state["norms"][-window:] if self.state["trained"] == trained else []
        norm = step.grad_norm().item()
        self.state = {
            "norms": [*recent, norm][-window:] if math.isfinite(norm) else recent,
            "trained": trained,
        }
        limit = _limit(recent, self.value["sigma"]) if 2 * len(recent) >= window else math.inf
        is_spike = not math.isfinite(norm) or norm > limit
        if is_distributed():  # All ranks skip, or none.
            is_spike = bool(all_reduce(step.grad_norm().new_full((), float(is_spike))))
        if is_spike:
            cause = f"skip_spikes: in step {step.progress.steps + 1:,} the gradients' norm is {norm:.3g}"
            raise SkipStep(lambda: cause)


def _limit(norms: Sequence[float], sigma: float) -> float:
    mean = math.fsum(norms) / len(norms)
    variance = math.fsum((norm - mean) ** 2 for norm in norms) / (len(norms) - 1)
    return mean + max(sigma * math.sqrt(variance), _ROUNDING * mean)


def _fingerprint(step: Step) -> int:
    """A number that changes with what trains, and is the same on every rank and after a resume."""
    rows = frozenset(f"{name} {[run[:2] for run in runs if run[2]]}" for name, runs in step.plan.rows.items())
    return _checksum(step.setup.timeline.never_trained, step.plan.frozen, rows)


@functools.lru_cache(maxsize=16)
def _checksum(*sets: frozenset[str]) -> int:
    return zlib.crc32(repr(sorted(frozenset().union(*sets))).encode())
