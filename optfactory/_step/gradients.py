"""The two controls that act on the gradients' norm: the guard against NaN and infinity, and clipping."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from optfactory._problems import some
from optfactory._step.control import Control, Step
from optfactory._step.norms import holds_on_any_rank
from optfactory._torch_private import multiply_each
from optfactory.optim._base import BaseOptimizer
from optfactory.optim._groups import entries
from optfactory.optim._mixed import member_for
from optfactory.optim._shards import local_values

_MOST_SKIPS_IN_A_ROW = 100


class NonFiniteGuard(Control):
    def is_due(self) -> bool:
        return self.run.timeline.recipe.on_nonfinite != "ignore"

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return  # L-BFGS has moved the weights by now, and its line search deals with a bad point.
        if not holds_on_any_rank(~step.grad_norm().isfinite()):
            self.run.skipped_in_a_row = 0
            return
        step.is_skipped = True
        if getattr(step.optimizer, "found_inf", None):
            return  # GradScaler has seen it too, and leaves the skipping to a fused optimizer.
        if self.run.timeline.recipe.on_nonfinite == "error":
            raise RuntimeError(
                f"on_nonfinite: {self._cause(step)}. No weight has moved. To go on, set on_nonfinite: skip."
            )
        self.run.count_skip(step.optimizer)
        if self.run.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise RuntimeError(
                f"on_nonfinite: {self.run.skipped_in_a_row} steps in a row have been skipped, and {self._cause(step)}. "
                "Check the data and the weights, and that zero_grad() is called after a skipped step too."
            )

    def _cause(self, step: Step) -> str:
        grads = {
            name: local_values(param.grad)
            for name, param, _ in entries(step.optimizer)
            if param.grad is not None
        }
        names = [name for name, grad in grads.items() if not grad.to_dense().isfinite().all()]
        where = f"of {some(names)} are" if names else "have a norm, here or on another rank, that is"
        return f"in step {self.run.steps + 1:,} the gradients {where} not finite"


class Clipping(Control):
    def is_due(self) -> bool:
        return self.run.timeline.recipe.clip_grad_norm is not None

    def before(self, step: Step) -> None:
        """Our optimizers take the factor into their kernels. For the others, the gradients are scaled in place."""
        optimizer, limit = step.optimizer, self.run.timeline.recipe.clip_grad_norm
        assert limit is not None
        factor = (limit / (step.grad_norm() + 1e-6)).clamp(max=1.0)  # As in torch's clip_grad_norm_.
        others = []
        for group in optimizer.param_groups:
            if isinstance(member := member_for(optimizer, group), BaseOptimizer):
                step.cleanup.enter_context(member._gradients_scaled(factor))
            else:
                others.append(group)
        # A CPU can look at the factor for nothing, and save a pass over the gradients.
        if others and not (factor.is_cpu and factor == 1):
            _scale_in_place(
                [local_values(p.grad) for g in others for p in g["params"] if p.grad is not None], factor
            )


@torch.no_grad()
def _scale_in_place(grads: list[Tensor], factor: Tensor) -> None:
    alike = defaultdict(list)
    for grad in grads:
        alike[grad.device, grad.dtype].append(grad)
    for (device, dtype), tensors in alike.items():
        multiply_each(tensors, factor.to(device, torch.promote_types(dtype, torch.float32)))
