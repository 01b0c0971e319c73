"""Notice gradients where the plan has none, and none where it has some."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from optfactory._explain.folding import fold
from optfactory._problems import some
from optfactory._step.control import Control, Step
from optfactory._step.run import Run
from optfactory._torch_private import is_fsdp1_shard
from optfactory.optim._groups import entries

_FIRST_STEPS = 5
_INTERVAL = 25
# LayerDrop and a mix of tasks leave a block out now and then, but not for so many steps in a row.
_PATIENCE = 90


class GradientAudit(Control):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unreached: dict[str, list[str]] = {}
        """The blocks that have had no gradient in this stage, with the parameters that should have."""

    def is_due(self) -> bool:
        return self._is_regular_check() or bool(self._unreached)

    def before(self, step: Step) -> None:
        # Under FSDP1, a rank gets no gradient for a parameter of which it holds nothing.
        params = {
            name: param
            for name, param, _ in entries(step.optimizer)
            if not is_fsdp1_shard(param) or param.numel()
        }
        frozen = self.run.never_trained | self.run.resting()
        if self.run.steps_on_these_flags == 0:
            trained = {
                path: [n for n in names if n in params and n not in frozen]
                for path, names in self.run.blocks.items()
            }
            self._unreached = {path: names for path, names in trained.items() if names}
        if self._is_regular_check():
            self._check_frozen({name: param for name, param in params.items() if name in frozen})
        self._check_blocks(params)

    def _is_regular_check(self) -> bool:
        steps = self.run.steps_on_these_flags
        return steps < _FIRST_STEPS or steps % _INTERVAL == 0

    def _check_frozen(self, frozen: Mapping[str, Tensor]) -> None:
        if thawed := [
            name for name, param in frozen.items() if param.requires_grad and param.grad is not None
        ]:
            self.run.warn_once(
                "thawed",
                f"These parameters are frozen in the plan, but are training: {some(thawed)}. Other code has set "
                "requires_grad on them, as PEFT's set_adapter and disable_adapter and Lightning's finetuning "
                "callbacks do. To hold them whatever their flags say, set drop_frozen: true. To unfreeze them on "
                "purpose, use stages or enable_grad.",
            )

    def _check_blocks(self, params: Mapping[str, Tensor]) -> None:
        self._unreached = {
            path: names
            for path, names in self._unreached.items()
            if all(name in params and params[name].grad is None for name in names)
        }
        if self._unreached and self.run.steps_on_these_flags >= _PATIENCE:
            paths, self._unreached = [path for path, _ in fold((path, 0) for path in self._unreached)], {}
            # With no gradient at all, something else applies them, such as an optimizer inside the backward pass.
            if any(param.grad is not None for param in params.values()):
                self.run.warn_once(
                    "unreached",
                    f"The plan trains {some(paths)}, but no gradient has reached them in {_PATIENCE} steps. Behind a "
                    "frozen input, reentrant activation checkpointing cuts them off: pass use_reentrant=False, or "
                    "call model.enable_input_require_grads(). If they are unused or were frozen after the build, "
                    "list them under frozen_modules.",
                )
