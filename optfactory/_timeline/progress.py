"""How far a run has come."""

from __future__ import annotations

from typing import NamedTuple


class Progress(NamedTuple):
    """With the timeline and the run's length, this decides all that the next step does."""

    steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    stage: str = ""
    """Empty for a config without stages."""
    stage_step: int = 0
    previous_stage: str = ""
    """What it did not train is new to this stage, and warms up."""
    never_joined: frozenset[str] = frozenset()
    """The previous stage's parameters that `unfreeze_every` had not reached when it ended. They are new too."""
    went_back: bool = False
    """Whether `set_stage` has ever returned to an earlier stage. It matters only with `unfreeze_every`."""

    def skipped(self) -> Progress:
        return self._replace(skipped_steps=self.skipped_steps + 1, skipped_in_a_row=self.skipped_in_a_row + 1)
