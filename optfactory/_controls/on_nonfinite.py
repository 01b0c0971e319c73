"""`on_nonfinite`: raise, or skip the step, when a gradient is NaN or infinite."""

from __future__ import annotations

from optfactory._controls.control import Control, SkipStep, Step
from optfactory._problems import some
from optfactory._runtime.needs import Capability
from optfactory._runtime.ranks import all_reduce
from optfactory.optim._groups import entries
from optfactory.optim._shards import local_values


class NonFiniteGuard(Control):
    needs = frozenset({Capability.ONE_CALL_A_STEP})

    def __init__(self, value: str) -> None:
        super().__init__(value)
        self.counts_steps = self.may_skip = value == "skip"

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return  # L-BFGS has moved the weights by now, and its line search deals with a bad point.
        if not all_reduce((~step.grad_norm().isfinite()).float()):
            return
        if getattr(step.optimizer, "found_inf", None):
            raise SkipStep  # GradScaler has seen it too, and leaves the skipping to a fused optimizer.
        if self.value == "skip":
            raise SkipStep(lambda: _cause(step))
        raise RuntimeError(f"{_cause(step)}. No weight has moved. To go on, set on_nonfinite: skip.")


def _cause(step: Step) -> str:
    grads = {
        name: local_values(param.grad) for name, param, _ in entries(step.optimizer) if param.grad is not None
    }
    names = [name for name, grad in grads.items() if not grad.to_dense().isfinite().all()]
    where = f"of {some(names)} are" if names else "have a norm, here or on another rank, that is"
    return f"on_nonfinite: in step {step.progress.steps + 1:,} the gradients {where} not finite"
