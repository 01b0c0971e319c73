"""A flat state dict in which each parameter has its own state and its own copy of its group's keys.

The keys are `state.NAME.KEY` and `param_groups.NAME.KEY`, as under torch's `flatten_optimizer_state_dict`. No value
depends on which other parameters a rank holds, so a checkpoint loads under any split of a pipeline.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._checkpoint.dcp import keys_to_come, placeholders
from optfactory._checkpoint.record import HAS_STATE, GroupRecord
from optfactory._runtime.discovery import calls_from
from optfactory._setup import Setup
from optfactory.optim._groups import entries
from optfactory.optim._muon import PARAM_LAYOUTS

_OF_ALL_MEMBERS = ("params", "param_names", PARAM_LAYOUTS)
_STAND_IN = "*"
"""Stands for a parameter on a rank whose optimizer has none, since that must keep the run's progress too."""


def flatten(optimizer: Optimizer, setup: Setup) -> dict[str, Any]:
    """Parameters that train but have not stepped yet get placeholders, so every step of a run has the same keys."""
    stepped = {name for name, param, _ in entries(optimizer) if optimizer.state.get(param)}
    with placeholders(optimizer, setup):
        saved = optimizer.state_dict()
    flat: dict[str, Any] = {}
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        record = GroupRecord.of(group)
        settings = {k: v for k, v in (keys_to_come(live, setup) | group).items() if k not in _OF_ALL_MEMBERS}
        members = dict(zip(live.get("param_names", ()), group["params"], strict=True)) or {_STAND_IN: None}
        for at, (name, number) in enumerate(members.items()):
            schemas = record.schemas[at : at + 1] if name in stepped else ()
            own = {HAS_STATE: record._replace(marks=[name in stepped], schemas=schemas).as_text()}
            flat |= {f"state.{name}.{key}": value for key, value in saved["state"].get(number, {}).items()}
            flat |= {f"param_groups.{name}.{key}": value for key, value in (settings | own).items()}
    return flat


def unflatten(flat: Mapping[str, Any]) -> StateDict:
    """A state dict with a group for each parameter, to be loaded by name."""
    sections: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for path, value in flat.items():
        section, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        sections[section][name][key] = value
    groups = [keys | {"params": [name]} for name, keys in sections["param_groups"].items()]
    return {"state": dict(sections["state"]), "param_groups": groups}


def as_template(flat: dict[str, Any], optimizer: Optimizer, stored_under: str) -> dict[str, Any]:
    """While `torch.distributed.checkpoint.load` is running, the keys that its checkpoint has. Otherwise `flat`.

    It reads only the keys that it is asked for, and raises for one that it lacks. Another config or another
    library's optimizer has saved other keys than those of `flat`.
    """
    readers = (
        f.f_locals.get("storage_reader") for f in calls_from("torch.distributed.checkpoint.state_dict_loader")
    )
    if (reader := next(filter(None, readers), None)) is None:
        return flat
    params: dict[str, Tensor | None] = {name: param for name, param, _ in entries(optimizer)}
    params = params or {_STAND_IN: None}
    template = {}
    for path, stored in reader.read_metadata().state_dict_metadata.items():
        if not path.startswith(f"{stored_under}."):
            continue
        path = path.removeprefix(f"{stored_under}.")
        if (name := path.partition(".")[2].rpartition(".")[0]) in params:
            template[path] = _room_for(stored, flat.get(path), params[name])
            continue
        while path and path not in flat:  # A dict or a list of tensors is stored item by item.
            path = path.rpartition(".")[0]
        if path:
            template[path] = flat[path]
    return template


def _room_for(stored: Any, live: Any, param: Tensor | None) -> Any:
    """A tensor is read into one that is sharded as it should be. Anything else takes the place of None."""
    if not hasattr(stored, "size"):
        return None
    if isinstance(live, Tensor) and live.shape == stored.size:
        return live
    if param is not None and param.ndim and param.shape == stored.size:
        return torch.zeros_like(param, dtype=stored.properties.dtype)
    return torch.zeros(stored.size, dtype=stored.properties.dtype)
