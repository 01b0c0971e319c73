"""Stages under Composer's `Trainer`. Without stages, pass it the optimizer and nothing else."""

from __future__ import annotations

from contextlib import ExitStack

from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from composer.utils import FSDPConfig

from optfactory._checkpoint.planner import ForeignLoadPlanner
from optfactory._step.api import all_stages_trainable
from optfactory.integrations._common import switches_parameters

__all__ = ["StagedTraining"]


class StagedTraining(Algorithm):  # type: ignore[misc, unused-ignore]  # Composer may not be installed.
    """Lets Composer wrap the model and load a checkpoint with the parameters of all stages in view.

    Pass it as `Trainer(optimizers=optimizer, algorithms=[StagedTraining()])`.
    """

    def __init__(self) -> None:
        self._until_fit = ExitStack()
        self._has_resting_parameters = False

    def __repr__(self) -> str:
        return "StagedTraining()"  # Composer saves this in its checkpoints.

    @property
    def find_unused_parameters(self) -> bool:
        return self._has_resting_parameters

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.INIT, Event.FIT_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        self._until_fit.close()
        if event == Event.INIT:
            # FSDP2's config takes no planner, and llm-foundry never saved under it.
            if isinstance(state.fsdp_config, FSDPConfig) and state.fsdp_config.load_planner is None:
                state.fsdp_config.load_planner = ForeignLoadPlanner()
            for optimizer in state.optimizers:
                self._has_resting_parameters = switches_parameters(optimizer)
                self._until_fit.enter_context(all_stages_trainable(optimizer))
