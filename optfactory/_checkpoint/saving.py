"""Add to a class's own state dict the record of what it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.groups import Algorithms
from optfactory._checkpoint.record import HAS_STATE, GroupRecord, RunRecord
from optfactory._checkpoint.settings import added_keys, spell_options
from optfactory._setup import Setup
from optfactory._spec.durations import RunLength
from optfactory.optim._options import Group
from optfactory.optim._schema import Schema


def is_torchs_format(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and state_dict.keys() >= {"state", "param_groups"}


def run_record(group: Group, setup: Setup) -> RunRecord:
    timeline, length = setup.timeline, setup.length
    matters = any(length._replace(total_steps=None)) and (
        timeline.is_scheduled or timeline.curves or timeline.stages
    )
    return RunRecord(setup.curves_in_words.get(group.get("name", ""), ""), length if matters else RunLength())


def add_records(saved: StateDict, optimizer: Optimizer, setup: Setup) -> None:
    algorithms = setup.algorithms
    shared = [key for key in saved["state"] if isinstance(key, str)]
    outside = [str(key) for key in saved if key not in ("state", "param_groups")]
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        # The live state decides what is marked, since a checkpointer may have added to the saved one.
        pairs = [
            (saved["state"].get(key) if optimizer.state.get(param) else None, param)
            for key, param in zip(saved_group["params"], group["params"], strict=True)
        ]
        record = GroupRecord(
            [bool(state) for state, _ in pairs], (), shared, outside, run=run_record(group, setup)
        )
        if any(record.marks) and not _algorithm_settles_state(optimizer, group, algorithms):
            record = record._replace(
                schemas=[Schema.of(state, param) if state else None for state, param in pairs]
            )
        if (planned := algorithms.planned(group)) and algorithms.planned_traits(group).writes_into_groups:
            kept = {key: value for key, value in planned.items() if key in group}
            record = record._replace(planned=spell_options(kept), added=added_keys(group, planned))
        saved_group[HAS_STATE] = record.as_text()
        shared, outside = [], []


def _algorithm_settles_state(optimizer: Optimizer, group: Group, algorithms: Algorithms) -> bool:
    """Whether a load can tell from the group's options alone what its state must hold."""
    traits = algorithms.traits(group)
    if traits.writes_into_groups:
        return False
    for param in filter(optimizer.state.get, group["params"]):
        state = traits.as_checked(optimizer.state[param])
        try:
            schema = traits.schema_to_check(state, param)
        except (ValueError, TypeError):  # The group holds a value that the constructor refuses.
            return False
        if schema is None or schema.wrong_keys(state) or schema.wrong_value(state, param):
            return False
    return True
