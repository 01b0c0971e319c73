"""`has_state`: what each saved group says about its parameters' state, so that a load never has to guess.

It is a `1` or a `0` for each parameter, which tells lost state from state never made. Where the algorithm does not
settle what the state holds, or the run has curves or knows the size of a step, a semicolon and a JSON record follow.
All that optfactory adds to torch's state dict stands in the groups, which every checkpoint tool keeps.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from optfactory._problems import Place
from optfactory._spec.durations import RunLength
from optfactory.optim._schema import Field, Opaque, Schema, Shaped

CHECKPOINT = Place(file="optimizer checkpoint")
USE_CARRY = "For a changed config or model, use optfactory.load_optimizer_state(optimizer, state_dict)."
HAS_STATE = "has_state"


class RunRecord(NamedTuple):
    """What a count of steps meant when it was saved."""

    curves: str = ""
    """The group's, in words."""
    length: RunLength = RunLength()
    """Empty unless the size of a step was known."""


class GroupRecord(NamedTuple):
    marks: Sequence[bool]
    schemas: Sequence[Schema | None] = ()
    """One for each parameter, or none at all."""
    shared: Sequence[str] = ()
    """Keys of the state that belong to no parameter."""
    outside: Sequence[str] = ()
    """Keys of the state dict beside `state` and `param_groups`."""
    planned: Mapping[str, str] | None = None
    """For a class that writes into its groups: the group's values when it was built, as text."""
    added: Sequence[str] = ()
    """Keys that the group has gained since."""
    run: RunRecord = RunRecord()

    def as_text(self) -> str:
        marks = "".join("1" if mark else "0" for mark in self.marks)
        if not (self.schemas or self.shared or self.outside or self.planned or self.run != RunRecord()):
            return marks
        numbers: dict[str, int] = {}
        chosen = [numbers.setdefault(json.dumps(_plain(schema)), len(numbers)) for schema in self.schemas]
        record = {
            "layouts": list(map(json.loads, numbers)),
            "params": chosen,
            "shared": self.shared,
            "outside": self.outside,
            "planned": self.planned,
            "added": self.added,
        } | ({"curves": self.run.curves, "length": self.run.length} if self.run != RunRecord() else {})
        return f"{marks};{json.dumps(record, separators=(',', ':'))}"

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> GroupRecord:
        text, _, rest = group.get(HAS_STATE, "").partition(";")
        marks = [mark == "1" for mark in text]
        if not rest:
            return cls(marks)
        try:
            record = json.loads(rest)
            distinct = [layout and _schema(*layout) for layout in record["layouts"]]
            schemas = [distinct[at] for at in record["params"]]
            planned = record["planned"] and dict(record["planned"])
            length = RunLength(*(size and int(size) for size in record.get("length", ())))
            run = RunRecord(str(record.get("curves", "")), length)
            return cls(
                marks, schemas, [*record["shared"]], [*record["outside"]], planned, [*record["added"]], run
            )
        except (ValueError, LookupError, TypeError) as error:
            raise CHECKPOINT.error(
                f"the {HAS_STATE} of group {group.get('name', '')!r} is damaged."
            ) from error


def _plain(schema: Schema | None) -> Any:
    """The parameter's shape, and for each key a shape, "param" for the parameter's own, "number" or None."""

    def plain(field: Field) -> Any:
        if isinstance(field, Shaped):
            return field.shape
        return "param" if isinstance(field, torch.dtype) else "number" if field is float else None

    return schema and (schema.param_shape, {key: plain(field) for key, field in schema.fields.items()})


def _schema(param_shape: list[int] | None, shapes: Mapping[str, Any]) -> Schema:
    named: dict[Any, Field] = {"param": torch.float32, "number": float, None: Opaque()}
    fields = {key: Shaped(tuple(s)) if isinstance(s, list) else named[s] for key, s in dict(shapes).items()}
    return Schema(fields, param_shape=None if param_shape is None else tuple(param_shape))
