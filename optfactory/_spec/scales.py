"""The two keys that scale the update layer by layer: `layer_decay` and `block_pattern`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from optfactory._problems import Place, did_you_mean, nearest, nearest_or_all, quoted, read_all
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.selectors import SELECTOR_KEYS, Selector
from optfactory._spec.values import ValueType

LR_SCALE = values.number(0).described("Scales the whole update, decay included. 0 freezes.")


@dataclass(frozen=True)
class LayerDecay:
    place: Place
    rate: float
    stack: str | None
    tower: Selector | None = None
    """If it is given, nothing outside it is touched."""


class PartScale(NamedTuple):
    """A scale for what lies under a path inside a block. The empty path is the whole block."""

    path: tuple[str, ...]
    scale: float
    place: Place


@dataclass(frozen=True)
class BlockPattern:
    place: Place
    pattern: tuple[str, ...]
    blocks: Mapping[str, tuple[PartScale, ...]]
    stack: str | None
    num_blocks: int | None


def _read_layer_decay(node: Node) -> LayerDecay:
    fields = _DECAY_FIELDS.read(node) if isinstance(node.read(), dict) else {"rate": _RATE.read(node)}
    if fields["rate"] == 0:
        raise node.place.error("a rate of 0 would stop every layer.", "Use 1 for no decay.")
    tower = Selector(node.place, modules=fields["modules"]) if "modules" in fields else None
    return LayerDecay(node.place, fields["rate"], fields.get("stack"), tower)


def _part_scales(node: Node, path: tuple[str, ...]) -> Iterator[PartScale]:
    def read_entry(entry: tuple[str, Node]) -> list[PartScale]:
        key, item = entry
        if key == "lr_scale":
            return [PartScale(path, LR_SCALE.read(item), node.place)]
        if not isinstance(item.read(), dict | None):
            hint = (
                did_you_mean(nearest(key, ["lr_scale"]))
                or f"For a submodule, write {key}: {{lr_scale: 0.5}}."
            )
            raise item.place.error(f"{quoted(key)} is neither lr_scale nor a submodule with one.", hint)
        inner = (*path, *key.split("."))
        # A submodule with no scale still has its name checked.
        return list(_part_scales(item, inner)) or [PartScale(inner, 1.0, item.place)]

    entries = {} if node.read() is None else values.entries_of(node, "{lr_scale: 0.5}")
    for scales in read_all(read_entry, entries.items()):
        yield from scales


def _read_blocks(node: Node) -> dict[str, tuple[PartScale, ...]]:
    entries = values.limited(node, values.entries_of(node, "{frozen: {lr_scale: 0}}"))
    return dict(zip(entries, read_all(lambda n: tuple(_part_scales(n, ())), entries.values()), strict=True))


def _read_block_pattern(node: Node) -> BlockPattern:
    fields = _PATTERN_FIELDS.read(node)

    def read_kind(item: Node) -> str:
        name = values.TEXT.read(item)
        if name not in fields["blocks"]:
            hint = nearest_or_all(name, fields["blocks"])
            raise item.place.error(f"{quoted(name)} is not a kind under blocks.", hint)
        return name

    pattern = tuple(read_all(read_kind, values.items_of(node.read()["pattern"])))
    return BlockPattern(node.place, pattern, fields["blocks"], fields.get("stack"), fields.get("num_blocks"))


_RATE = values.number(0, 1)
_STACK = values.optional(values.TEXT).described("The block stack's path. Needed where the model has several.")
_DECAY_FIELDS = values.record(
    {"rate": _RATE, "stack": _STACK, "modules": SELECTOR_KEYS["modules"]},
    "{rate: 0.8, stack: encoder.layer}",
    ["rate"],
)
_PATTERN_FIELDS = values.record(
    {
        "pattern": values.one_or_more(values.TEXT).described(
            "Kinds of block, repeated to the stack's length."
        ),
        "blocks": ValueType(
            _read_blocks, {"type": "object", "additionalProperties": {"$ref": "#/$defs/part"}}
        ),
        "stack": _STACK,
        "type": values.choice(["pattern"]),
        "num_blocks": values.optional(values.number(1, whole=True)).described("Must be the stack's length."),
    },
    "{pattern: [a, b], blocks: {a: {}, b: {lr_scale: 0}}}",
    ["pattern", "blocks"],
)

LAYER_DECAY = values.one_or_more(
    ValueType(_read_layer_decay, {"anyOf": [_RATE.schema, _DECAY_FIELDS.schema]})
)
BLOCK_PATTERN = ValueType(_read_block_pattern, values.value_schema(_PATTERN_FIELDS.schema))
PART_SCHEMA = {
    "type": ["object", "null"],
    "properties": {"lr_scale": LR_SCALE.schema},
    "additionalProperties": {"$ref": "#/$defs/part"},
}
