"""torch's `foreach` and `fused` steps take a group's tensors in one call, which cannot span device meshes."""

from __future__ import annotations

from optfactory._checkpoint.live import factory_of
from optfactory._step.control import Control, Step
from optfactory._step.run import Run
from optfactory.optim._groups import is_named
from optfactory.optim._shards import is_distributed, is_dtensor


class MeshSplit(Control):
    """Has groups split by mesh for the update only, so the saved layout does not depend on the sharding."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._was_needed = False

    def is_due(self) -> bool:
        return self._was_needed or (self.run.steps_on_these_flags == 0 and is_distributed())

    def before(self, step: Step) -> None:
        for group in step.optimizer.param_groups:
            # Ours work on local shards, and other libraries' may keep counters in a group.
            if is_named(group) and factory_of(self.run, group).cls.__module__.startswith("torch.optim"):
                meshes = {p: p.device_mesh if is_dtensor(p) else None for p in group["params"]}
                if len(set(meshes.values())) > 1:
                    step.meshes |= meshes
        self._was_needed = bool(step.meshes)
