"""A curve in place of an optimizer's number, or of one in a tuple such as `betas`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from optfactory._problems import ConfigError, read_all
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.algorithm import Argument
from optfactory._spec.curves import Curve, read_curve
from optfactory._spec.values import ValueType


def read_argument(key: str, argument: Argument, node: Node) -> Any:
    """Its value, with a `Curve` wherever one stands for a number."""
    if not _is_curve(argument, node):
        return argument.type.read(node)
    if key == "lr":
        raise node.place.error(
            "lr cannot be a curve.",
            "Give the peak as lr, and its factor as schedule: [{from: 0, to: 1, steps: 2%}, {name: cosine, to: 0.1}].",
        )
    number = _finite(argument.number)
    if argument.numbers == 1:
        return read_curve(node, number, None)
    items = node.read()
    if not isinstance(items, list) or len(items) != argument.numbers:
        hint = f"Put the curve in place of one of them: {key}: [{{from: 0.85, to: 0.95}}, 0.999]."
        raise values.expected(node, f"a list of {argument.numbers} numbers", hint)

    def read_item(item: Node) -> Any:
        return (
            read_curve(item, number, None) if _holds_a_mapping(item) else values.optional(number).read(item)
        )

    return tuple(read_all(read_item, items))


def _is_curve(argument: Argument, node: Node) -> bool:
    """An argument without a type may take a mapping of its own. There, a curve is known by its `from`."""
    if not argument.numbers or not _holds_a_mapping(node):
        return False
    try:
        argument.type.read(node)
    except ConfigError:
        return True
    first = next(item for item in values.items_of(node) if _holds_a_mapping(item))
    return isinstance(first.value, dict) and "from" in first.value


def _holds_a_mapping(node: Node) -> bool:
    return isinstance(node.value, dict) or (
        isinstance(node.value, list) and any(map(_holds_a_mapping, node.value))
    )


def _finite(number: ValueType[Any]) -> ValueType[float]:
    def read(node: Node) -> float:
        if isinstance(number.read(node), int):
            raise node.place.error("this argument takes whole numbers, and a curve passes through others.")
        return float(values.number(-1e300, 1e300).read(node))

    return ValueType(read, number.schema)


def curves_in(value: Any) -> list[Curve]:
    return [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, Curve)]


def map_curves(value: Any, function: Callable[[Curve], Any]) -> Any:
    """`value` with each curve in it replaced by what `function` gives for it."""
    if isinstance(value, tuple):
        return tuple(function(item) if isinstance(item, Curve) else item for item in value)
    return function(value) if isinstance(value, Curve) else value


def at_the_start(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: map_curves(value, lambda curve: curve.phases[0].start) for key, value in arguments.items()}


def at_the_extremes(value: Any) -> Iterator[Any]:
    yield map_curves(value, lambda curve: curve.extremes[0])
    yield map_curves(value, lambda curve: curve.extremes[1])


def labelled(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value by its key, and each item of a tuple by a label such as `betas_0`."""
    for key, value in arguments.items():
        if isinstance(value, tuple):
            yield from ((f"{key}_{at}", item) for at, item in enumerate(value))
        else:
            yield key, value
