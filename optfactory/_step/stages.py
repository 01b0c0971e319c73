"""The two controls of the stages: one counts the steps, and one warms up what a stage has unfrozen."""

from __future__ import annotations

from torch.optim import Optimizer

from optfactory._step.control import Control, Step
from optfactory.optim._groups import entries


class Stages(Control):
    def is_due(self) -> bool:
        return self.run.force_trainable > 0

    def before(self, step: Step) -> None:
        """Inside `all_stages_trainable`, other stages' parameters have gradients but must not move."""
        resting = self.run.resting()
        for name, param, _ in entries(step.optimizer):
            if name in resting:
                param.grad = None

    def after(self, optimizer: Optimizer) -> None:
        if position := self.run.position:
            self.run.move_to(optimizer, position._replace(stage_step=position.stage_step + 1))


class Warmup(Control):
    def is_due(self) -> bool:
        position = self.run.position
        return position is not None and position.stage_step + 1 < self.run.stages[position.stage].warmup_steps

    def before(self, step: Step) -> None:
        assert self.run.position
        name, done, previous = self.run.position
        stage, before = self.run.stages[name], self.run.stages.get(previous)
        newcomers = stage.trainable - before.trainable if before else stage.trainable
        step.scale(newcomers, (done + 1) / stage.warmup_steps)
