"""Read an optimizer's arguments, and the type of value each takes, from its signature."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from torch.optim.optimizer import required

from optfactory._spec import values
from optfactory._spec.algorithm import Argument
from optfactory._spec.values import ValueType

# These mean the same in every optimizer, whether or not its constructor checks them.
_RANGES: dict[str, tuple[float, float | None]] = {
    "lr": (0, None),
    "weight_decay": (0, None),
    "eps": (0, None),
    "momentum": (0, 1),
    "betas": (0, 1),
}
_WHOLE = values.number(whole=True)


def read_arguments(cls: type) -> tuple[Mapping[str, Argument], bool]:
    """The arguments after the parameters, and whether others are taken too."""
    return _read_arguments(cls)


@cache
def _read_arguments(cls: type) -> tuple[Mapping[str, Argument], bool]:
    arguments: dict[str, Argument] = {}
    constructors = [vars(owner)["__init__"] for owner in cls.__mro__[:-1] if "__init__" in vars(owner)]
    for constructor in constructors:
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        if constructor is not constructors[0] and any(
            parameter.name == "defaults" for parameter in parameters
        ):
            break  # This is torch's base class, or a library's own in its place.
        for parameter in parameters[1:]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                argument = _argument(parameter, constructor)
                if argument.required and constructor is not constructors[0]:  # The subclass may supply it.
                    argument = replace(argument, required=False, is_listed=False)
                arguments.setdefault(parameter.name, argument)
        # With **kwargs, the rest is up to the base class.
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return arguments, False
    return arguments, True


def _argument(parameter: inspect.Parameter, constructor: Callable[..., None]) -> Argument:
    is_required = parameter.default is parameter.empty or parameter.default is required
    default = None if is_required else parameter.default
    annotation = _evaluated(parameter.annotation, constructor)
    value_type = _value_type(parameter.name, default, annotation)
    number, numbers = _number_type(parameter.name), 0
    if isinstance(default, tuple | list) and all(
        item is None or type(item) in (int, float) for item in default
    ):
        numbers = len(default) if len(default) > 1 else 0
    elif (
        value_type in (number, _WHOLE)
        or type(default) in (int, float)
        or (default is None and value_type is values.ANYTHING)
    ):
        number, numbers = _WHOLE if value_type is _WHOLE else number, 1
    if not is_required and default is None:
        value_type = values.optional(value_type)
    return Argument(value_type, default, is_required, numbers=numbers, number=number)


@cache
def _number_type(name: str) -> ValueType[Any]:
    return values.number(*_RANGES.get(name, ()))


def _value_type(name: str, default: Any, annotation: Any) -> ValueType[Any]:
    if words := _literals(annotation):
        return values.choice(words)
    types = set(re.findall(r"\w+", str(annotation)))
    number = _number_type(name)
    if isinstance(default, tuple | list):
        if not default or not all(item is None or type(item) in (int, float) for item in default):
            return values.ANYTHING
        item = values.optional(number) if None in default else number
        return values.tuple_of(item, len(default)) if "..." not in str(annotation) else values.ANYTHING
    if types & {"tuple", "Tuple", "list", "List", "dict", "Dict", "Sequence", "Callable"}:
        return values.ANYTHING
    if isinstance(default, bool) or (default is None and "bool" in types):
        return values.BOOLEAN
    if "int" in types and "float" not in types and not isinstance(default, float):
        return _WHOLE
    if isinstance(default, float) or "float" in types or name in _RANGES.keys() - {"betas"}:
        return number
    return values.TEXT if isinstance(default, str) or "str" in types else values.ANYTHING


def _evaluated(annotation: Any, constructor: Callable[..., None]) -> Any:
    """An annotation as an object. One that is text and names what is not imported stays text."""
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, inspect.unwrap(constructor).__globals__, {})["value"]
    except (NameError, TypeError, KeyError, SyntaxError, AttributeError):
        return annotation


def _literals(annotation: Any) -> list[str]:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return [part for part in parts if isinstance(part, str)]
    return [word for part in parts for word in _literals(part)]
