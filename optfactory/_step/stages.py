"""The two controls of the stages: what a stage leaves at rest, and the rates that it gives to the others."""

from __future__ import annotations

from optfactory._step.control import Control, Step
from optfactory.optim._groups import entries


class Resting(Control):
    """Inside `all_stages_trainable`, other stages' parameters have gradients but must not move."""

    def is_due(self) -> bool:
        return self.run.force_trainable > 0

    def before(self, step: Step) -> None:
        resting = self.run.resting()
        for name, param, _ in entries(step.optimizer):
            if name in resting:
                param.grad = None


class StageRates(Control):
    """A stage's warm-up, and its `lr_scale` where no schedule carries that. Both multiply any scheduler's rate."""

    def is_due(self) -> bool:
        if not (position := self.run.position):
            return False
        stage = self.run.stages[position.stage]
        last_join = (stage.unfreeze_every or 0) * len(stage.turns) if stage.warmup_steps else 0
        return position.stage_step + 1 < last_join + stage.warmup_steps or (
            stage.lr_scale != 1 and not self.run.is_scheduled
        )

    def before(self, step: Step) -> None:
        assert self.run.position
        stage = self.run.stages[self.run.position.stage]
        if stage.lr_scale != 1 and not self.run.is_scheduled:
            step.scale((entry.name for entry in entries(step.optimizer)), stage.lr_scale)
        for names, share in self.run.timeline.warming(self.run.position):
            step.scale(names, share)
