"""A run's progress and its controls' state, as keys of the parameter groups. Every group holds the same."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from optfactory._checkpoint.record import CHECKPOINT, GroupRecord
from optfactory._problems import Place, did_you_mean, nearest, quoted, warn
from optfactory._spec.durations import RunLength
from optfactory._spec.keys import CONTROL_STATE_KEYS, COUNT_KEYS, STAGE_POSITION_KEYS
from optfactory._timeline.progress import Progress
from optfactory._timeline.timeline import Timeline
from optfactory.optim._options import Group, State
from optfactory.optim._schema import Schema, is_amount


def stage_keys(progress: Progress) -> Group:
    """What `previous_stage` needs beside a name goes into it as JSON, since DCP cannot load a new key."""
    previous = progress.previous_stage
    if progress.never_joined or progress.went_back:
        more = {"never_joined": sorted(progress.never_joined), "went_back": progress.went_back}
        previous = json.dumps({"name": previous, **more})
    return dict(zip(STAGE_POSITION_KEYS, (progress.stage, progress.stage_step, previous), strict=True))


def count_keys(progress: Progress) -> Group:
    return dict(
        zip(COUNT_KEYS, (progress.steps, progress.skipped_steps, progress.skipped_in_a_row), strict=True)
    )


def control_keys(states: Mapping[str, State]) -> Group:
    """As text, which every checkpoint tool keeps whole."""
    return {CONTROL_STATE_KEYS[key]: json.dumps(state) for key, state in states.items()}


class SavedProgress(NamedTuple):
    """Each part is empty if the checkpoint's config did not need it."""

    position: Mapping[str, Any] = {}
    counts: Mapping[str, Any] = {}
    """Both are by the fields of `Progress`."""
    schedules: Mapping[str, str] = {}
    curves: Mapping[str, str] = {}
    """Both are in words, by the group's name."""
    length: RunLength = RunLength()
    is_exact: bool = True
    """Whether it is loaded by `load_state_dict`."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> SavedProgress:
        position = _shared(
            groups, STAGE_POSITION_KEYS, STAGE_POSITION_KEYS, (str, int, str), "position in the stages"
        )
        keys = (*COUNT_KEYS, "run_schedule")
        counts = _shared(groups, ("run_step", "run_schedule"), keys, (int, int, int, str), "count of steps")
        with suppress(ValueError, LookupError, TypeError):  # Otherwise it is only a name.
            more = json.loads(position["previous_stage"])
            joined, went_back = frozenset(more["never_joined"]), bool(more["went_back"])
            position |= {"previous_stage": more["name"], "never_joined": joined, "went_back": went_back}
        if counts:
            counts["steps"] = counts.pop("run_step")
        schedules = {
            group.get("name", ""): group["run_schedule"] for group in reversed(groups) if "run_step" in group
        }
        runs = {group.get("name", ""): GroupRecord.of(group).run for group in reversed(groups)}
        curves = {name: runs[name].curves for name in schedules}
        return cls(
            position,
            counts,
            schedules,
            curves,
            next((run.length for run in runs.values() if any(run.length)), RunLength()),
        )

    def applied_to(self, progress: Progress, timeline: Timeline) -> Progress:
        """A position in a stage that the config lacks is left out."""
        if self.position.get("stage") in timeline.stages:
            progress = progress._replace(**{"never_joined": frozenset(), "went_back": False, **self.position})
        return progress._replace(**self.counts)


def check_stage(group: Group, timeline: Timeline, current: str) -> None:
    """For an exact resume from a checkpoint with this group."""
    stage = SavedProgress.of([group]).position.get("stage")
    if stage is not None and timeline.stages:
        require_stage(timeline, stage, CHECKPOINT)
    elif stage is not None:
        warn(CHECKPOINT.say(f"it was saved in stage {stage!r}, but the config has no stages."))
    elif timeline.stages:
        warn(CHECKPOINT.say(f"it has no stage, so the run goes on in {current!r}."))


def require_stage(timeline: Timeline, name: str, place: Place) -> None:
    if name not in timeline.stages:
        hint = did_you_mean(nearest(str(name), timeline.stages))
        raise place.error(
            f"there is no stage {quoted(str(name))}.", hint, f"The stages are: {', '.join(timeline.stages)}."
        )


def _shared(
    groups: Sequence[Group], telling: Sequence[str], keys: Sequence[str], types: Sequence[type], what: str
) -> Group:
    """The values on which the groups must agree. A group that was added after the last step has none yet."""
    found: Group = {}
    for index, group in enumerate(groups):
        if group.keys().isdisjoint(telling):
            continue
        for key, kind in zip(keys, types, strict=True):
            value = group.get(key)
            if key in group and type(value) is not kind:
                raise CHECKPOINT.error(
                    f"param_groups[{index}] has a damaged {what}: {key} is a {type(value).__name__}."
                )
            if value is None or (kind is int and value < 0):
                raise CHECKPOINT.error(f"param_groups[{index}] has a damaged {what}.")
            if key != "run_schedule" and found.setdefault(key, value) != value:
                raise CHECKPOINT.error(
                    f"its groups disagree on {key}: {found[key]!r} and {value!r}.",
                    "They are not from one save.",
                )
    return found


def steps_in_state(state_dict: Mapping[str, Any]) -> int | None:
    """For a checkpoint without a count of its own: the highest that its algorithm has kept, if it keeps one."""
    holders = [*state_dict.get("state", {}).values(), *state_dict["param_groups"]]
    counts = [holder.get("step") for holder in holders if isinstance(holder, Mapping)]
    return max((int(count) for count in counts if count is not None and is_amount(count)), default=None)


def read_control_state(groups: Sequence[Group], key: str, schema: Schema) -> State:
    """A control that the checkpoint's config did not have starts anew."""
    name = CONTROL_STATE_KEYS[key]
    if (text := _shared(groups, [name], [name], [str], name).get(name)) is None:
        return schema.new_state()
    try:
        state = dict(json.loads(text))
        fault = schema.wrong_keys(state, allow_others=False) or schema.wrong_value(state)
    except (ValueError, TypeError):
        fault = "is no JSON object"
    if fault:
        raise CHECKPOINT.error(f"its {name} is damaged: {fault}.")
    return state
