"""torch's `foreach` and `fused` steps take a group's tensors in one call, which cannot span device meshes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from optfactory._checkpoint.live import factory_of
from optfactory._step.control import Control, Step
from optfactory._step.run import Run
from optfactory.optim._groups import is_named
from optfactory.optim._options import Group
from optfactory.optim._shards import is_dtensor

_MEMBERS = ("params", "param_names")


class MeshSplit(Control):
    """Splits groups by mesh for the update only, so the saved layout does not depend on the sharding.

    It comes last, so that the other controls see whole groups.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._may_be_needed = True

    def is_due(self) -> bool:
        return self._may_be_needed or self.run.steps_on_these_flags == 0

    def before(self, step: Step) -> None:
        groups = step.optimizer.param_groups
        parts = [part for group in groups for part in self._parts(group)]
        self._may_be_needed = len(parts) > len(groups)
        if self._may_be_needed:
            step.cleanup.callback(groups.__setitem__, slice(None), list(groups))
            groups[:] = parts

    def _parts(self, group: Group) -> list[Group]:
        # Ours work on local shards, and other libraries' may keep counters in a group.
        if not is_named(group) or not factory_of(self.run, group).cls.__module__.startswith("torch.optim"):
            return [group]
        by_mesh: dict[Hashable, list[int]] = defaultdict(list)
        for at, param in enumerate(group["params"]):
            by_mesh[param.device_mesh if is_dtensor(param) else None].append(at)
        if len(by_mesh) < 2:
            return [group]
        return [
            group | {key: [group[key][at] for at in some] for key in _MEMBERS} for some in by_mesh.values()
        ]
