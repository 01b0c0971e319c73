"""Work out the length of the run, and check that the config's durations fit into it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from optfactory._problems import Problems
from optfactory._spec.argument_curves import curves_in
from optfactory._spec.curves import Curve
from optfactory._spec.durations import Duration, RunLength, how_to_give, in_steps
from optfactory._spec.schedules import AnySchedule
from optfactory._timeline.progress import Progress
from optfactory._timeline.timeline import Stage, Timeline

LengthReader = Callable[[], RunLength]
"""Asks a trainer. That may make it set up its data, so it is called only for a config that needs the length."""


def checked_length(
    timeline: Timeline, controls: Mapping[str, Any], read_length: LengthReader | None, problems: Problems
) -> RunLength:
    """The config's own length wins over the trainer's. Without `read_length`, it comes later and nothing is checked."""
    durations, curves = durations_of(timeline, controls), _argument_curves(timeline)
    is_stated = timeline.total_steps or any(timeline.sizes)
    is_needed = (
        is_stated or timeline.is_scheduled or curves or any(each.unit != "steps" for each in durations)
    )
    trainers = read_length() if read_length and is_needed else RunLength()
    sizes = RunLength(*(own or theirs for own, theirs in zip(timeline.sizes, trainers, strict=True)))
    stated = in_steps(timeline.total_steps, sizes)
    length = sizes._replace(total_steps=stated or trainers.total_steps)
    if read_length is None:
        return length
    if timeline.total_steps and stated and trainers.total_steps not in (None, stated):
        cause = f"the block plans for {stated:,} steps, and the trainer will take {trainers.total_steps:,}."
        problems.warn(timeline.total_steps.place, cause, "Leave total_steps out to follow the trainer.")
    for duration in durations:
        with problems.collecting():
            duration.check(length)
    for schedule in filter(None, (timeline.schedule, *timeline.group_schedules.values(), *curves)):
        _check_schedule(schedule, length.total_steps, "the run", length, problems)
    for curve in (timeline.schedule, *(stage.schedule for stage in timeline.stages.values())):
        if isinstance(curve, Curve) and not curve.extremes[1]:
            problems.warn(curve.place, "it is 0 throughout, so nothing is learned.", "A warm-up needs to: 1.")
    _check_stages(timeline, length, problems)
    return length


def _argument_curves(timeline: Timeline) -> list[Curve]:
    return [curve for own in timeline.curves.values() for value in own.values() for curve in curves_in(value)]


def durations_of(timeline: Timeline, controls: Mapping[str, Any]) -> list[Duration]:
    found = [timeline.total_steps, *controls.values()]
    schedules = [timeline.schedule, *timeline.group_schedules.values(), *_argument_curves(timeline)]
    for stage in timeline.stages.values():
        found += [stage.steps, stage.warmup_steps, stage.unfreeze_every]
        schedules.append(stage.schedule)
    found += [duration for schedule in schedules if schedule for duration in schedule.durations]
    return [value for value in found if isinstance(value, Duration)]


def _check_schedule(
    schedule: AnySchedule, span: int | None, spans: str, length: RunLength, problems: Problems
) -> None:
    """`span` is the number of steps in what it `spans`: the run, or a stage."""
    if span is None:
        is_explained = any(in_steps(duration, length) is None for duration in schedule.durations)
        if schedule.needs_span and length.total_steps is None and not is_explained:
            cause = f"{schedule.name} needs total_steps, to know where it ends."
            problems.error(schedule.place, cause, how_to_give("total_steps"))
    schedule.check(span, spans, length, problems)


def _check_stages(timeline: Timeline, length: RunLength, problems: Problems) -> None:
    start, previous = 0, ""
    starts = {progress.stage: progress for progress in timeline.stage_starts(length)}
    for number, (name, stage) in enumerate(timeline.stages.items(), 1):
        total, steps = length.total_steps, in_steps(stage.steps, length)
        if total is not None and start >= total:
            # A trainer's length may be that of a short trial run, which is no reason to refuse the config.
            problems.report(
                "error" if timeline.total_steps else "warn",
                stage.place,
                f"this stage never starts: those before it take {start:,} steps, and total_steps is {total:,}.",
                "Shorten them, or give them shares such as 10%.",
            )
            total = None
        rest_of_run = total and total - start
        _check_warmup(stage, total, length, problems)
        if stage.schedule:
            _check_schedule(stage.schedule, steps or rest_of_run, "the stage", length, problems)
        if stage.unfreeze_every and not problems.errors:
            waves = len(timeline.waves(starts.get(name) or Progress(stage=name, previous_stage=previous)))
            span = steps if steps and number < len(timeline.stages) else rest_of_run
            _check_turns(stage, waves, span, length, problems)
        start, previous = start + (steps or 0), name


def _check_warmup(stage: Stage, total: int | None, length: RunLength, problems: Problems) -> None:
    warmup, steps = in_steps(stage.warmup_steps, length), in_steps(stage.steps, length)
    if not stage.warmup_steps or not warmup:
        return
    if total is not None and warmup > total:
        cause = f"the warm-up takes {warmup:,} steps, and the run has only {total:,}."
        problems.error(stage.warmup_steps.place, cause, "Shorten it, or give a share such as 5%.")
    elif steps and warmup > steps:
        cause = (
            f"the warm-up is longer than the stage's {steps:,} steps, so the rate jumps when the stage ends."
        )
        problems.warn(stage.warmup_steps.place, cause)


def _check_turns(stage: Stage, waves: int, span: int | None, length: RunLength, problems: Problems) -> None:
    place, every = stage.place.child("unfreeze_every"), in_steps(stage.unfreeze_every, length) or 0
    if waves == 1:
        problems.warn(place, "this stage does not newly train several blocks, so there are no turns to take.")
    elif span and (late := sum(number * every >= span for number in range(waves))):
        problems.warn(
            place,
            f"the stage ends after {span:,} steps, before {late} of its {waves} parts join.",
            f"The last would join at its step {(waves - 1) * every:,}.",
        )
