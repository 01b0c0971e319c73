"""Types of value. Each one both reads a node and describes itself in JSON Schema."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from optfactory._problems import ConfigError, did_you_mean, nearest, quoted, read_all
from optfactory._source import limits
from optfactory._source.nodes import Node
from optfactory._source.reading import read_scalar

T = TypeVar("T")
Collected = TypeVar("Collected", bound=Sized)
Schema = dict[str, Any]

# Editors that follow YAML 1.1 see `1e-3` as text.
_NUMBER = r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_NUMBER_AS_TEXT = {"type": "string", "pattern": f"^{_NUMBER}( */ *{_NUMBER})?$"}
BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class ValueType(Generic[T]):
    read: Callable[[Node], T]
    """Raises `ConfigError` for a node that is not of this type."""
    schema: Schema

    def described(self, description: str) -> ValueType[T]:
        return replace(self, schema={**self.schema, "description": description})


def expected(node: Node, what: str, *hints: str) -> ConfigError:
    return node.place.error(f"expected {what}, found {node.describe()}.", *hints)


def value_schema(*choices: Schema) -> Schema:
    """Any of `choices`, or an interpolation, which may stand for any value."""
    return {"anyOf": [*choices, {"$ref": "#/$defs/interpolation"}]}


def any_case(words: Iterable[str]) -> str:
    """A JSON Schema pattern for any of `words`. Those have no flag that ignores letter case."""
    return "|".join(
        "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in word) for word in words
    )


def number(
    minimum: float | None = None, maximum: float | None = None, *, whole: bool = False
) -> ValueType[Any]:
    """A number, also as text or as a fraction. With a minimum it must be finite too."""
    what = "a whole number" if whole else "a number"
    if minimum is not None:
        what += f" of {minimum:g} or more" if maximum is None else f" from {minimum:g} to {maximum:g}"
    low = -math.inf if minimum is None else minimum
    high = maximum if maximum is not None else math.inf if minimum is None else 1.7e308

    def read(node: Node) -> int | float:
        value = node.read()
        if isinstance(value, str):
            value = _quotient(node, value) if value.count("/") == 1 else read_scalar(value.strip())
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise expected(node, what, _comma_hint(str(value), whole))
        if whole and re.fullmatch(r"[1-9][0-9]{0,2}\.000", (node.text or "").strip()):
            raise expected(
                node, what, f"Write {value:g}, or {value:g}_000 if that point separates thousands."
            )
        if not low <= value <= high or (whole and value % 1 != 0):
            raise expected(node, what)
        return int(value) if whole else float(value)

    bounds = {key: bound for key, bound in (("minimum", minimum), ("maximum", maximum)) if bound is not None}
    return ValueType(
        read, value_schema({"type": "integer" if whole else "number", **bounds}, _NUMBER_AS_TEXT)
    )


def _comma_hint(text: str, whole: bool) -> str:
    is_grouped = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+", text)
    if is_grouped and (whole or text.count(",") > 1):
        return f"Write {text.replace(',', '_')}, with no comma."
    if is_grouped:
        return f"Write {text.replace(',', '_')} or {text.replace(',', '.')}, with no comma."
    return "Write a decimal point, and no comma." if re.fullmatch(r"[-+]?[0-9]+,[0-9eE+-]+", text) else ""


def _quotient(node: Node, text: str) -> float | str:
    above, below = (read_scalar(part.strip()) for part in text.split("/"))
    if {type(above), type(below)} - {int, float}:
        return text
    if not below:
        raise node.place.error(f"{quoted(text)} divides by zero.")
    return float(above / below)


def _read_boolean(node: Node) -> bool:
    word = str(node.read()).strip().lower()
    if word not in (*BOOLEAN_WORDS, "0", "1"):
        raise expected(node, "true or false")
    return BOOLEAN_WORDS.get(word, word == "1")


def _read_text(node: Node) -> str:
    value = node.read()
    if node.text is not None and value is not None:
        return node.text
    if isinstance(value, bool | float):
        raise expected(
            node, "text", "Put it in quotes: YAML read it as a number or a boolean, and changed it."
        )
    if not isinstance(value, str | int) or value == "":
        raise expected(node, "text")
    return str(value)


def _read_anything(node: Node) -> Any:
    value = node.read()
    if isinstance(value, dict):
        return {key: _read_anything(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_read_anything(item) for item in value]
    return read_scalar(value) if isinstance(value, str) and re.match(f"{_NUMBER}$", value[:99]) else value


BOOLEAN = ValueType(_read_boolean, value_schema({"type": "boolean"}, {"enum": list(BOOLEAN_WORDS)}))
TEXT = ValueType(_read_text, {"type": ["string", "number"]})
ANYTHING = ValueType(_read_anything, {})


def choice(words: Sequence[str]) -> ValueType[Any]:
    def read(node: Node) -> str:
        text = str(node.read()).strip()
        for word in words:
            if word.lower() == text.lower() and node.value is not None:
                return word
        raise expected(node, f"one of {', '.join(words)}", did_you_mean(nearest(text, words)[:1]))

    return ValueType(
        read, value_schema({"enum": list(words)}, {"type": "string", "pattern": f"^({any_case(words)})$"})
    )


def optional(value_type: ValueType[T]) -> ValueType[T | None]:
    def read(node: Node) -> T | None:
        return None if node.read() in (None, "None") else value_type.read(node)

    return ValueType(read, {"anyOf": [value_type.schema, {"type": "null"}]})


def tuple_of(value_type: ValueType[T], length: int) -> ValueType[tuple[T, ...]]:
    """A list of a fixed length, or the same written as Python writes a tuple."""

    def read(node: Node) -> tuple[T, ...]:
        items = node.read()
        if isinstance(items, str):
            items = [node.holding(part) for part in items.strip("()[] ,").split(",")]
        if not isinstance(items, list) or len(items) != length:
            split = isinstance(items, list) and len(items) > length
            hint = "A comma ends a number: write 0.9, not 0,9." if split else ""
            raise expected(node, f"a list of {length} numbers", hint)
        return tuple(read_all(value_type.read, items))

    array = {"type": "array", "items": value_type.schema, "minItems": length, "maxItems": length}
    return ValueType(read, value_schema(array, {"type": "string", "pattern": "^[^,]+(,[^,]+)+$"}))


def one_or_more(value_type: ValueType[T]) -> ValueType[tuple[T, ...]]:
    """A list that is not empty, or a single item written without the list."""

    def read(node: Node) -> tuple[T, ...]:
        if node.read() == []:
            raise expected(node, "at least one item")
        return tuple(read_all(value_type.read, items_of(node) or [node]))

    return ValueType(read, list_schema(value_type.schema))


def list_schema(item: Schema) -> Schema:
    return value_schema(item, {"type": "array", "items": item})


def items_of(node: Node) -> list[Node]:
    """The items of a list. Nothing is an empty list, and anything else a list of one."""
    value = node.read()
    return value if isinstance(value, list) else [] if value is None else [node]


def limited(node: Node, entries: Collected, most: int = limits.ENTRIES) -> Collected:
    if len(entries) > most:
        raise node.place.error(f"there are more than {most:,} entries.")
    return entries


def entries_of(node: Node, example: str) -> dict[str, Node]:
    entries = node.read()
    if not isinstance(entries, dict):
        raise expected(node, f"a mapping such as {example}")
    return entries


def unknown_key(key: str, node: Node, known: Iterable[str], what: str = "a known key") -> ConfigError:
    known = list(known)
    if re.match(r"\w+(:|\s*=)", key):
        hint = "Write 'key: value', with a space after the colon."
    elif node.value is None and re.fullmatch(r"[0-9]{3}[A-Za-z]*", key):
        hint = "A comma ends a value inside braces. Write thousands as 1_000, and a fraction with a decimal point."
    elif node.value is None and re.fullmatch(r"[0-9.eE+-]+", key):
        hint = "A comma ends a value inside braces: write a decimal point, or put the whole value in quotes."
    elif key in ("min_lr", "lr_min", "eta_min", "min_lr_ratio", "alpha_f") and "floor" in known:
        hint = "Write floor, which is the share of the rate at the end: 0.1 is a tenth."
    else:
        hint = did_you_mean(nearest(key, known)) or f"Known here: {', '.join(known)}."
    return node.place.error(f"{quoted(key)} is not {what}.", hint)


def record(
    fields: Mapping[str, ValueType[Any]], example: str, required: Sequence[str] = ()
) -> ValueType[dict[str, Any]]:
    """A mapping with these keys and no others."""

    def read_entry(entry: tuple[str, Node]) -> tuple[str, Any]:
        key, node = entry
        if key not in fields:
            raise unknown_key(key, node, fields)
        return key, fields[key].read(node)

    def read(node: Node) -> dict[str, Any]:
        found = dict(read_all(read_entry, entries_of(node, example).items()))
        if missing := [key for key in required if key not in found]:
            raise node.place.error(f"{' and '.join(missing)} must be given, as in {example}.")
        return found

    return ValueType(read, object_schema(fields, required))


def object_schema(fields: Mapping[str, ValueType[Any]], required: Sequence[str] = ()) -> Schema:
    properties = {key: value_type.schema for key, value_type in fields.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }
