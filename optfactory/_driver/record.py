"""A driver as a versioned record of Python's own types, which is what a pickle holds of it.

The keys are a stored format, so they are spelt out here and follow no class's fields. The model is left out: a copy
of an optimizer must not drag it along.
"""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from optfactory import optim
from optfactory._algorithms.groups import Algorithms
from optfactory._checkpoint.progress import SavedProgress, count_keys, stage_keys
from optfactory._driver.driver import Driver
from optfactory._runtime.pipeline import Pipeline
from optfactory._runtime.runtime import Runtime
from optfactory._setup import Setup
from optfactory._spec.curves import Curve, Phase
from optfactory._spec.durations import Duration, RunLength
from optfactory._spec.schedule_functions import ScheduleFunction
from optfactory._spec.schedules import Schedule
from optfactory._timeline.progress import Progress
from optfactory._timeline.timeline import Stage, Timeline

VERSION = 1
Record = dict[str, Any]


def record_of(driver: Driver) -> Record:
    setup, runtime = driver.setup, driver.setup.runtime
    return {
        "version": VERSION,
        # Our own classes go by their public names.
        "algorithms": {
            name: (cls.__name__ if getattr(optim, cls.__name__, None) is cls else cls, dict(arguments))
            for name, (cls, arguments) in setup.algorithms.constructors.items()
        },
        "planned_options": setup.algorithms.planned_options,
        "timeline": _plain_timeline(setup.config_timeline),
        "controls": {key: _plain(value) for key, value in setup.config_controls.items()},
        "base_rates": setup.base_rates,
        "layers": setup.layers,
        "elsewhere": setup.elsewhere,
        "changed_flags": setup.changed_flags,
        "pipeline": setup.pipeline and (setup.pipeline.groups, setup.pipeline.names),
        "holds_norm_statistics": setup.holds_norm_statistics,
        "length": tuple(setup.length),
        "trainer": (
            runtime.read_length is not None,
            runtime.takes_over,
            dict(runtime.hands_over),
            runtime.not_ready,
        ),
        "progress": stage_keys(driver.progress) | count_keys(driver.progress) | {"run_schedule": ""},
        "control_states": {key: (control.state, control.stats) for key, control in driver.controls.items()},
        "warned_of": driver.auditor.warned_of,
        "was_loaded": bool(driver.last_load),
    }


def driver_from(record: Record) -> Driver:
    if record["version"] > VERSION:
        raise ValueError(
            f"This pickled optimizer has format version {record['version']}, which needs a later optfactory."
        )
    constructors = {
        name: (getattr(optim, cls) if isinstance(cls, str) else cls, arguments)
        for name, (cls, arguments) in record["algorithms"].items()
    }
    knows_length, takes_over, hands_over, not_ready = record["trainer"]
    setup = Setup(
        Algorithms(constructors, record["planned_options"]),
        _timeline(record["timeline"]),
        {key: _value(value) for key, value in record["controls"].items()},
        Runtime(RunLength if knows_length else None, {}, takes_over, hands_over, not_ready=not_ready),
        RunLength(*record["length"]),
        record["base_rates"],
        record["layers"],
        record["elsewhere"],
        record["pipeline"] and Pipeline(*record["pipeline"]),
        record["changed_flags"],
        record["holds_norm_statistics"],
    )
    driver = Driver(setup, SavedProgress.of([record["progress"]]).applied_to(Progress(), setup.timeline))
    for key, (state, stats) in record["control_states"].items():
        driver.controls[key].state, driver.controls[key].stats = state, stats
    driver.auditor.warned_of.update(record["warned_of"])
    driver.last_load = SavedProgress() if record["was_loaded"] else None
    return driver


def _plain_timeline(timeline: Timeline) -> Record:
    stages = {
        name: (
            s.trainable,
            *map(_plain, (s.steps, s.warmup_steps, s.lr_scale, s.schedule, s.unfreeze_every)),
            s.turns,
        )
        for name, s in timeline.stages.items()
    }
    return {
        "stages": stages,
        "never_trained": timeline.never_trained,
        "rows": timeline.rows,
        "schedule": _plain(timeline.schedule),
        "group_schedules": {name: _plain(schedule) for name, schedule in timeline.group_schedules.items()},
        "length": (_plain(timeline.total_steps), *timeline.sizes[1:]),
        "curves": {
            name: {key: _plain(value) for key, value in own.items()} for name, own in timeline.curves.items()
        },
    }


def _timeline(record: Record) -> Timeline:
    return Timeline(
        {name: Stage(*map(_value, stage)) for name, stage in record["stages"].items()},
        record["never_trained"],
        record["rows"],
        _value(record["schedule"]),
        {name: _value(schedule) for name, schedule in record["group_schedules"].items()},
        _value(record["length"][0]),
        RunLength(None, *record["length"][1:]),
        {name: {key: _value(v) for key, v in own.items()} for name, own in record.get("curves", {}).items()},
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Duration):
        return {"duration": (value.amount, value.unit, value.text)}
    if isinstance(value, Schedule):
        fields = value.name, value.warmup, value.floor, value.decay, value.milestones, value.gamma
        return {"schedule": _plain(fields)}
    if isinstance(value, Curve):
        return {"curve": [_plain((p.name, p.start, p.end, p.steps, p.power)) for p in value.phases]}
    if isinstance(value, ScheduleFunction):
        return {"function": value.name}
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _value(plain: Any) -> Any:
    match plain:
        case {"duration": fields}:
            return Duration(*fields)
        case {"schedule": fields}:
            return Schedule(*_value(fields))
        case {"curve": phases}:
            return Curve(tuple(Phase(*_value(fields)) for fields in phases))
        case {"function": path}:
            return ScheduleFunction(path)
    return tuple(map(_value, plain)) if isinstance(plain, tuple) else plain


copyreg.pickle(Driver, lambda driver: (sys.modules["optfactory"]._restore_driver, (record_of(driver),)))
