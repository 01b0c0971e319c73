"""A JSON Schema for editors, made from the definitions that the parser reads with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from optfactory._source.locating import BLOCK_PATHS
from optfactory._spec import values
from optfactory._spec.algorithm import Algorithm, Argument
from optfactory._spec.curves import CURVE_SCHEMA
from optfactory._spec.keys import BLOCK_KEYS, RULE_KEYS, STAGE_KEYS
from optfactory._spec.scales import PART_SCHEMA
from optfactory._spec.selectors import SELECTOR_KEYS, SELECTORS_SCHEMA
from optfactory._spec.values import Schema, ValueType


def make_schema(algorithms: Sequence[Algorithm], other_names: Iterable[str]) -> Schema:
    """The schema of a file that is an optimizer block, or a training config with one in it.

    `other_names` are accepted too, with any arguments.
    """
    names = sorted({*(algorithm.name for algorithm in algorithms), *other_names})
    name = values.value_schema(
        {"enum": names}, {"type": "string", "pattern": rf"^({values.any_case(names)})$|[.:]"}
    )

    def mapping(keys: Mapping[str, ValueType[Any]], chooser: str) -> Schema:
        """A mapping whose other keys depend on the algorithm that `chooser` names."""
        properties = {key: value_type.schema for key, value_type in keys.items()}
        properties[chooser] = {**name, "description": properties[chooser]["description"]}
        cases = [
            {
                "if": _has(chooser, {"type": "string", "pattern": f"^{values.any_case([algorithm.name])}$"}),
                "then": _arguments(algorithm, keys, chooser == "name"),
            }
            for algorithm in algorithms
        ]
        return {"type": "object", "properties": properties, "allOf": cases}

    block = values.value_schema({"$ref": "#/$defs/block"})
    placed = [_nested(path, block) for path in BLOCK_PATHS]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "optfactory config",
        "if": {"anyOf": [_nested(path, {}) for path in BLOCK_PATHS]},
        "then": {"anyOf": placed},
        "else": {"$ref": "#/$defs/block"},
        "$defs": {
            "block": mapping(BLOCK_KEYS, "name"),
            "rule": mapping(RULE_KEYS, "optimizer")
            | {"anyOf": [{"required": [key]} for key in SELECTOR_KEYS]},
            "stage": values.object_schema(STAGE_KEYS),
            "selectors": SELECTORS_SCHEMA,
            "part": PART_SCHEMA,
            "curve": CURVE_SCHEMA,
            "interpolation": {"type": "string", "pattern": r"\$\{|^\?\?\?$"},
            **{f"arguments.{algorithm.name}": _argument_types(algorithm) for algorithm in algorithms},
        },
    }


def _argument_types(algorithm: Algorithm) -> Schema:
    return {
        "properties": {key: _argument_type(key, argument) for key, argument in algorithm.arguments.items()}
    }


def _argument_type(key: str, argument: Argument) -> Schema:
    if key == "lr" or not argument.numbers:
        return argument.type.schema
    curve: Schema = {"$ref": "#/$defs/curve"}
    if argument.numbers > 1:
        items = {"anyOf": [argument.number.schema, curve]}
        curve = {"type": "array", "items": items, "minItems": argument.numbers, "maxItems": argument.numbers}
    return {"anyOf": [argument.type.schema, curve]}


def _arguments(algorithm: Algorithm, keys: Mapping[str, ValueType[Any]], has_rules: bool) -> Schema:
    schema: Schema = {"$ref": f"#/$defs/arguments.{algorithm.name}"}
    if not algorithm.takes_any_argument:
        schema["propertyNames"] = {"enum": [*keys, *algorithm.arguments, *sorted(algorithm.ignores)]}
    if has_rules:
        rule = {"if": {"required": ["optimizer"]}, "else": _arguments(algorithm, RULE_KEYS, has_rules=False)}
        # A merged rule may give arguments to the algorithm that another rule names.
        schema["if"] = _has("on_overlap", {"type": "string", "pattern": f"^{values.any_case(['merge'])}$"})
        schema["else"] = {"properties": {"param_groups": {**rule, "items": rule}}}
    return schema


def _has(key: str, schema: Schema) -> Schema:
    return {"type": "object", "required": [key], "properties": {key: schema}}


def _nested(path: Sequence[str], schema: Schema) -> Schema:
    return _has(path[0], _nested(path[1:], schema)) if path else schema
