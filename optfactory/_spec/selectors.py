"""The selector: the one way to name parameters, shared by freezing, groups and stages."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from optfactory._model.info import ROLES
from optfactory._problems import Place, quoted, read_all
from optfactory._source import limits
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.patterns import Pattern, compile_glob, compile_regex
from optfactory._spec.values import ValueType


class Span(NamedTuple):
    """Whole numbers from `first` to `last` inclusive. Negative ones count from the end."""

    first: int
    last: int
    text: str
    place: Place


@dataclass(frozen=True)
class Selector:
    """All keys that are set must hold, and any one item of a key will do."""

    place: Place
    param_str_match: tuple[Pattern, ...] = ()
    modules: tuple[Pattern, ...] = ()
    layers: tuple[Span, ...] = ()
    module_type: tuple[Pattern, ...] = ()
    ndim: tuple[Span, ...] = ()
    role: tuple[str, ...] = ()
    exclude: tuple[Selector, ...] = ()
    rows: tuple[Span, ...] = ()

    @property
    def has_rows(self) -> bool:
        """Whether it takes only some rows of what it selects."""
        return bool(self.rows) or any(other.has_rows for other in self.exclude)

    def terms(self) -> dict[str, list[str]]:
        """The keys that are set, with their items as written."""
        written = {key: getattr(self, key) for key in SELECTOR_KEYS}
        return {
            key: [getattr(i, "text", None) or str(i) for i in items]
            for key, items in written.items()
            if items
        }

    def __str__(self) -> str:
        terms = self.terms()
        if list(terms) == ["param_str_match"] and len(self.param_str_match) == 1:
            return quoted(self.param_str_match[0].text)
        return "{" + ", ".join(f"{key}: {' or '.join(items)}" for key, items in terms.items()) + "}"


def _several(item_type: ValueType[tuple[Any, ...]]) -> ValueType[tuple[Any, ...]]:
    """One or more of a type that reads as several items itself."""
    many = values.one_or_more(item_type)
    return ValueType(lambda node: tuple(item for items in many.read(node) for item in items), many.schema)


def _comma_separated(node: Node) -> list[Node]:
    parts = [part.strip() for part in values.TEXT.read(node).split(",")]
    if not any(parts):
        raise values.expected(node, "text")
    return [node.holding(part) for part in values.limited(node, parts, limits.NAMES) if part]


def regex_text(node: Node) -> str:
    # `disable_grad: no` would otherwise freeze every norm.
    if node.text and node.text.lower() in values.BOOLEAN_WORDS:
        raise node.place.error(
            f"{quoted(node.text)} could be a regex or a boolean.",
            "Put a regex in quotes. For none, write null.",
        )
    return values.TEXT.read(node)


def _read_regex(node: Node) -> Pattern:
    return compile_regex(regex_text(node), node.place)


def _read_globs(node: Node) -> tuple[Pattern, ...]:
    return tuple(read_all(lambda part: compile_glob(part.read(), node.place), _comma_separated(node)))


def _read_roles(node: Node) -> tuple[str, ...]:
    return tuple(read_all(_ROLE.read, _comma_separated(node)))


def _read_span(node: Node) -> Span:
    text = node.read()
    if not (span := re.fullmatch(r"(-?[0-9]{1,9})(?:\s*[-\u2013]\s*(-?[0-9]{1,9}))?", text)):
        slice_hint = "A range is written with a dash, and includes both ends: 1-3 is 1, 2 and 3."
        raise values.expected(
            node, "a number or a range such as 0-3", slice_hint if re.search(r":|\.\.", text) else ""
        )
    first, last = int(span[1]), int(span[2] or span[1])
    if first > last and (first < 0) == (last < 0):
        raise node.place.error(f"the range {text} runs backwards.", f"Write {last}-{first}.")
    return Span(first, last, text, node.place)


def _read_layers(node: Node) -> tuple[Span, ...]:
    if not isinstance(node.read(), dict):
        return tuple(read_all(_read_span, _comma_separated(node)))
    if not (ends := _ENDS.read(node)):
        raise values.expected(node, "first or last, as in {last: 4}")
    spans = {"first": lambda size: (0, size - 1), "last": lambda size: (-size, -1)}
    return tuple(Span(*spans[end](size), f"{end} {size}", node.place) for end, size in ends.items())


def _read_ndims(node: Node) -> tuple[Span, ...]:
    spans = tuple(read_all(_read_span, _comma_separated(node)))
    if any(min(span.first, span.last) < 0 for span in spans):
        raise values.expected(node, "a number of dimensions, 0 or more")
    return spans


def selector_from(entries: Mapping[str, Node], place: Place) -> Selector:
    """The selector made of a mapping that holds selector keys only."""
    if not entries:
        raise place.error("no parameters are selected.", f"Add one of {', '.join(SELECTOR_KEYS)}.")
    return Selector(place, **_FIELDS.read(Node(dict(entries), place)))


def _read_selector(node: Node) -> Selector:
    value = node.read()
    if isinstance(value, list):
        raise values.expected(
            node, "a regex or a selector", "A regex that starts with '[' needs single quotes."
        )
    if isinstance(value, dict):
        return selector_from(value, node.place)
    return Selector(node.place, param_str_match=(_read_regex(node),))


def _read_selectors(node: Node) -> tuple[Selector, ...]:
    return tuple(read_all(_read_selector, values.items_of(node)))


def _read_module_selectors(node: Node) -> tuple[Selector, ...]:
    is_unset = node.read() in (None, "", [])
    return () if is_unset else (Selector(node.place, modules=_GLOBS.read(node)),)


_ROLE = values.choice(ROLES)
_ROLES_AS_TYPED = {"type": "string", "pattern": f"^(({values.any_case(ROLES)})[, ]*)+$"}
_SIZE = values.number(1, whole=True)
_ENDS = values.record({"first": _SIZE, "last": _SIZE}, "{last: 4}")
_SPANS = {"type": ["integer", "string"], "pattern": r"^[-0-9, ]+$"}
_GLOBS = _several(ValueType(_read_globs, values.TEXT.schema))

SELECTORS = ValueType(_read_selectors, {"$ref": "#/$defs/selectors"})
MODULE_SELECTORS = ValueType(_read_module_selectors, values.optional(_GLOBS).schema)

SELECTOR_KEYS: dict[str, ValueType[Any]] = {
    "param_str_match": values.one_or_more(ValueType(_read_regex, values.TEXT.schema)).described(
        "A regex, searched for in the parameter's name."
    ),
    "modules": _GLOBS.described(
        "Whole dotted segments of the name; * globs within one, ^ anchors at the root."
    ),
    "layers": _several(ValueType(_read_layers, {"anyOf": [_SPANS, _ENDS.schema]})).described(
        "Index in a block stack: 0, 0-3, -1, {first: 4} or {last: 4}."
    ),
    "module_type": _GLOBS.described("Class name of the owning module or of one of its bases; * globs."),
    "ndim": _several(ValueType(_read_ndims, _SPANS)).described(
        "Dimensions of the unsharded parameter: 1 or 2-4."
    ),
    "role": _several(ValueType(_read_roles, {"anyOf": [_ROLE.schema, _ROLES_AS_TYPED]})).described(
        "What the parameter is to the model."
    ),
    "rows": _several(ValueType(_read_layers, {"anyOf": [_SPANS, _ENDS.schema]})).described(
        "Indices along dimension 0, written as for layers."
    ),
    "exclude": SELECTORS.described("A regex, a selector or a list of either, to take out."),
}
_FIELDS = values.record(SELECTOR_KEYS, "{modules: mlp}")
SELECTORS_SCHEMA = values.list_schema({"anyOf": [{"type": ["string", "number", "null"]}, _FIELDS.schema]})
