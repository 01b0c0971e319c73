"""`clip_grad_norm`: the update that `torch.nn.utils.clip_grad_norm_` before `step()` would give."""

from __future__ import annotations

from optfactory._controls.control import Control, Step
from optfactory._runtime.needs import Capability


class Clipping(Control):
    needs = frozenset({Capability.GLOBAL_NORM, Capability.NO_OTHER_CLIPPING})

    def before(self, step: Step) -> None:
        step.grad_factor = (self.value / (step.grad_norm() + 1e-6)).clamp(max=1.0)
