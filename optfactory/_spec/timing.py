"""Turn a block's durations into steps, and check that they fit into the run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from optfactory._problems import Place, Problems
from optfactory._spec.durations import Duration, RunLength
from optfactory._spec.schedules import Schedule, WrittenSchedule
from optfactory._spec.spec import Recipe


class LengthSource(NamedTuple):
    """What the caller knows of the length of the run."""

    read: Callable[[], RunLength]
    is_trainer: bool = False
    """A trainer is asked only if the block needs it, and gives way to the block. A keyword wins over the block."""
    is_provisional: bool = False
    """The trainer cannot tell yet. Durations get stand-ins, and are checked when the block is read again."""


_FAR = 10**12


class Timing:
    def __init__(self, fields: Mapping[str, Any], source: LengthSource | None, problems: Problems) -> None:
        """`fields` are the block's recipe keys."""
        self._fields = fields
        self._source = source or LengthSource(RunLength)
        self._problems = Problems() if self._source.is_provisional else problems

    def recipe(self) -> Recipe:
        own = {key: self._fields[key] for key in ("clip_grad_norm", "on_nonfinite") if key in self._fields}
        schedule = self.schedule_of_run(self._fields.get("schedule"))
        monitor_every = self._steps(self._fields.get("monitor_every"))
        return Recipe(*self._known_length(), schedule, monitor_every=monitor_every, **own)

    def schedule_of_run(self, written: WrittenSchedule | None) -> Schedule | None:
        return written and self._resolved(written, self._length.total_steps, "the run")

    def of_stage(
        self, fields: Mapping[str, Any], place: Place, earlier: Sequence[int | None]
    ) -> dict[str, Any]:
        """A stage's durations and schedule. `earlier` are the lengths of the stages before it."""
        found: dict[str, Any] = {
            key: self._steps(fields.get(key)) for key in ("steps", "warmup_steps", "unfreeze_every")
        }
        steps, warmup = found["steps"], found["warmup_steps"] or 0
        total = self._length.total_steps if fields.get("schedule") else self._known_length().total_steps
        start = sum(length or 0 for length in earlier)
        if total is not None and start >= total:
            cause = f"this stage never starts: those before it take {start:,} steps, and total_steps is {total:,}."
            # A trainer's length may be that of a short trial, which a config with stages has always been fit for.
            is_stated = not self._source.is_trainer or self._fields.get("total_steps")
            self._problems.report(
                "error" if is_stated else "warn",
                place,
                cause,
                "Shorten them, or give them shares such as 10%.",
            )
            total = None
        if total is not None and warmup > total:
            cause = f"the warm-up takes {warmup:,} steps, and the run has only {total:,}."
            self._problems.error(
                fields["warmup_steps"].place, cause, "Shorten it, or give a share such as 5%."
            )
        elif steps and warmup > steps:
            cause = f"the warm-up is longer than the stage's {steps:,} steps, so the rate jumps when the stage ends."
            self._problems.warn(fields["warmup_steps"].place, cause)
        length = steps or (total and total - start)
        written = fields.get("schedule")
        return found | {
            "warmup_steps": warmup,
            "schedule": written and self._resolved(written, length, "the stage"),
        }

    def _resolved(self, written: WrittenSchedule, length: int | None, spans: str) -> Schedule | None:
        with self._problems.collecting():
            return written.resolved(self._length, length, spans, self._problems)
        return Schedule("constant") if self._source.is_provisional else None

    def _steps(self, duration: Duration | None) -> int | None:
        with self._problems.collecting():
            return duration and duration.in_steps(RunLength() if duration.unit == "steps" else self._length)
        return _FAR if self._source.is_provisional else None

    def _known_length(self) -> RunLength:
        """The length, unless a trainer would have to be asked only for this."""
        is_stated = self._fields.get("total_steps") or self._fields.get("steps_per_epoch")
        return (
            self._length
            if is_stated or "_length" in vars(self) or not self._source.is_trainer
            else RunLength()
        )

    @cached_property
    def _length(self) -> RunLength:
        given, written = self._source.read(), self._fields.get("total_steps")

        def chosen(of_block: int | None, of_caller: int | None) -> int | None:
            return (of_block or of_caller) if self._source.is_trainer else (of_caller or of_block)

        per_epoch, total = chosen(self._fields.get("steps_per_epoch"), given.steps_per_epoch), None
        if written and (self._source.is_trainer or not given.total_steps):
            with self._problems.collecting():
                if written.unit not in ("steps", "epochs"):
                    raise written.place.error("the run cannot be a share of itself.", "Give steps or epochs.")
                total = written.in_steps(RunLength(None, per_epoch))
        if written and total and given.total_steps and total != given.total_steps:
            cause = f"the block plans for {total:,} steps, and the trainer will take {given.total_steps:,}."
            self._problems.warn(written.place, cause, "Leave total_steps out to follow the trainer.")
        return RunLength(chosen(total, given.total_steps), per_epoch)
