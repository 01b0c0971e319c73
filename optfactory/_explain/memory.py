"""The bytes of weights, gradients, the optimizer's state and temporaries in each stage, in all or on one rank."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from optfactory._algorithms.traits import Traits, traits_of
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._timeline.timeline import RowRun
from optfactory.optim._elementwise import ElementwiseOptimizer
from optfactory.optim._parts import elements_to_gather, waits_for_the_end


class StageMemory(NamedTuple):
    stage: str
    weights: int
    gradients: int
    state: int | None
    """None if an optimizer does not show its size."""
    temporaries: int
    """The most that a step needs beside these, on a GPU."""


class Memory:
    """Of the first of `ranks` ranks that share out dimension 0 as FSDP2 does. No other rank has more."""

    def __init__(self, decisions: Decisions, ranks: int = 1) -> None:
        self._decisions, self.ranks = decisions, ranks
        self._kinds = [
            ((-(-info.shape[0] // ranks), *info.shape[1:]) if info.shape else (), info.dtype)
            for info in decisions.inventory.params
        ]

    def by_stage(self) -> list[StageMemory]:
        """A parameter gets its state in the first stage that trains it, and keeps it while it rests."""
        found, weights = [], self._bytes(range(len(self._kinds)))
        trained: set[int] = set()
        for stage in self._decisions.stages:
            trained |= stage.trainable
            state = known_sum(self.state(group, trained) for group in self._decisions.groups)
            updated = self._updated_at_once(stage.trainable)
            gradients = self._bytes(updated)
            temporaries = self._temporaries(updated, self._decisions.timeline.rows.get(stage.spec.name, {}))
            if self._steps_in_backward:
                # Autograd makes each part of a tied weight's gradient, and then their sum, before any update of it.
                most = max(gradients, 3 * self._bytes(filter(self._is_tied, updated)))
                gradients, temporaries = most, max(gradients + temporaries - most, 0)
            found.append(StageMemory(stage.spec.name, weights, gradients, state, temporaries))
        return found

    @property
    def _steps_in_backward(self) -> bool:
        return "step_in_backward" in self._decisions.spec.controls

    def _is_tied(self, at: int) -> bool:
        return len(self._decisions.inventory.params[at].names) > 1

    def _updated_at_once(self, trainable: Set[int]) -> Set[int]:
        """The parameters whose gradients exist at the same time. Under `step_in_backward`, the largest such set."""
        if not self._steps_in_backward:
            return trainable
        infos = self._decisions.inventory.params
        at_the_end = {
            at for at in trainable if waits_for_the_end(infos[at].shape, self._is_tied(at), self.ranks > 1)
        }
        enough = elements_to_gather(sum(math.prod(info.shape) for info in infos))
        updates: list[set[int]] = [set()]
        elements = 0
        for at in sorted(trainable - at_the_end, key=lambda at: (infos[at].use_order, at), reverse=True):
            if elements >= enough:
                updates, elements = [*updates, set()], 0
            updates[-1].add(at)
            elements += math.prod(infos[at].shape)
        return at_the_end | max(updates, key=self._bytes)

    def _temporaries(self, updated: Set[int], rows: Mapping[str, Sequence[RowRun]]) -> int:
        """Groups are stepped one after another. Copies of weights are held throughout."""
        of_steps, decisions = [0], self._decisions
        copies = self._bytes(updated) if "monitor_every" in decisions.spec.controls else 0
        for group in decisions.groups:
            traits, shapes = _traits(group), defaultdict(list)
            for at in filter(updated.__contains__, group.members):
                shapes[self._kinds[at][1]].append(self._kinds[at][0])
                # Only our own classes can leave rows out. For others, those rows are copied and put back.
                runs = rows.get(decisions.inventory.params[at].name)
                if runs and not issubclass(traits.cls, ElementwiseOptimizer):
                    held = sum(stop - start for start, stop, scale in runs if scale != 1)
                    copies += self._bytes([at]) * held // runs[-1][1]
            of_steps += [traits.temporaries(alike, getattr(torch, dtype)) for dtype, alike in shapes.items()]
        return copies + max(of_steps)

    def beyond_the_table(self) -> int:
        """What the end of an ordinary backward pass needs for the two parts of each tied weight's gradient."""
        trained = set[int]().union(*(stage.trainable for stage in self._decisions.stages))
        return 0 if self._steps_in_backward else 2 * self._bytes(filter(self._is_tied, trained))

    def plain(self) -> list[dict[str, Any]]:
        return [stage._asdict() for stage in self.by_stage()]

    def state(self, group: GroupDecision, trained: set[int]) -> int | None:
        traits, sizes = _traits(group), []
        kinds = Counter(self._kinds[at] for at in group.members if at in trained)
        for (shape, dtype), copies in kinds.items():
            schema = traits.schema(shape, getattr(torch, dtype), device="meta")
            size = schema.nbytes(shape) if schema else None
            sizes.append(size and size * copies)
        return known_sum(sizes)

    def _bytes(self, members: Iterable[int]) -> int:
        kinds = Counter(self._kinds[at] for at in members)
        return sum(
            math.prod(shape) * getattr(torch, dtype).itemsize * n for (shape, dtype), n in kinds.items()
        )


def _traits(group: GroupDecision) -> Traits:
    return traits_of(group.settings.algorithm.cls, group.settings.given, group.settings.extra)


def known_sum(sizes: Iterable[int | None]) -> int | None:
    """None if one of them is."""
    sizes = list(sizes)
    return None if None in sizes else sum(filter(None, sizes))
