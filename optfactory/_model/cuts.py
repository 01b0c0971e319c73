"""How a module's `forward` cuts up the outputs of a fused projection, read from its source. Nothing is run.

A weight's shape is the same whether its parts alternate or lie one after another. Only the code tells: it
reshapes the outputs into several axes, and takes the parts along one of them. Whatever axes come before that
one repeat the parts. Sizes and `if`s are worked out from the module's own numbers and flags.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
import re
from collections.abc import Sequence, Set
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from optfactory._model.forward import definitions
from optfactory._model.info import Interleaving

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_PART_COUNTS = range(2, 5)
_USUAL_PARTS = 3
_MOST_NESTED_CALLS = 3


class _Outputs(NamedTuple):
    """The result of a projection."""

    name: str
    total: int
    axes: tuple[int, ...] | None
    """The sizes of the axes that its outputs have been reshaped into, if they are known."""
    rank: int = 3


class _Multiple(NamedTuple):
    """A size that is written as a number of parts, or as a multiple of one: `3` or `3 * self.head_dim`."""

    parts: int
    size: int | None


class _Member(NamedTuple):
    """`self`, or something that is reached from it."""

    value: object
    name: str = ""
    """The attribute of `self` that it lies under."""


_Scope = dict[str, Any]


def read_cuts(module: nn.Module, names: Set[str]) -> dict[str, Interleaving]:
    """Those of the named members whose parts alternate, or may."""
    reader = _Reader(module, names)
    try:
        reader.call("forward", [], {})
    except Exception:  # Code that is beyond this reader must not keep a model from being planned.
        reader.is_readable = False
    if not reader.is_readable:
        counts = {name: count_outputs(getattr(module, name, None)) for name in names}
        return {name: Interleaving(count, _USUAL_PARTS, None) for name, count in counts.items() if count}
    return {name: found for name, found in reader.found.items() if found.repeats != 1}


class _Reader:
    """Goes through the statements once. A value that it cannot tell is `None`."""

    def __init__(self, module: nn.Module, names: Set[str]) -> None:
        self.found: dict[str, Interleaving] = {}
        self.is_readable = True
        self._module, self._names = module, names
        self._calls: list[list[FunctionType]] = []

    def call(self, method: str, args: list[Any], keywords: _Scope, is_super: bool = False) -> Any:
        overrides = self._calls[-1][1:] if is_super else definitions(type(self._module), method)
        if not overrides or len(self._calls) > _MOST_NESTED_CALLS:
            return None
        if not (function := _parse(overrides[0])):
            self.is_readable &= method != "forward"
            return None
        names = [arg.arg for arg in function.args.args]
        values = [_Member(self._module), *args] if names[:1] == ["self"] else args
        scope = dict(zip(names, values, strict=False)) | keywords
        self._calls.append(overrides)
        self._run(function.body, scope)
        self._calls.pop()
        return scope.get("return")

    def _run(self, body: Sequence[ast.stmt], scope: _Scope) -> None:
        for statement in body:
            if isinstance(statement, ast.If):
                test = self._value(statement.test, scope)
                is_known = isinstance(test, int)
                self._run(statement.body if test or not is_known else [], scope)
                self._run(statement.orelse if not test or not is_known else [], scope)
            elif isinstance(statement, ast.For | ast.With | ast.Try):
                self._run(statement.body, scope)
            elif isinstance(statement, ast.Assign):
                value = self._value(statement.value, scope)
                for target in statement.targets:
                    _assign(target, value, scope)
            elif isinstance(statement, ast.AnnAssign):
                _assign(statement.target, self._value(statement.value, scope), scope)
            elif isinstance(statement, ast.Return):
                scope["return"] = self._value(statement.value, scope)

    def _value(self, node: ast.AST | None, scope: _Scope) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return _Multiple(number, number) if number in _PART_COUNTS else number
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id=name):
                return scope.get(name)
            case ast.Attribute(value=owner, attr=name):
                return _attribute(self._value(owner, scope), name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self._values(items, scope)
            case ast.UnaryOp(op=ast.USub() | ast.Not() as sign, operand=operand):
                if (size := _size(self._value(operand, scope))) is not None:
                    return -size if isinstance(sign, ast.USub) else not size
            case ast.BinOp(left=left, op=sign, right=right):
                return self._combine(self._value(left, scope), sign, self._value(right, scope))
            case ast.Subscript(value=owner, slice=index):
                return self._index(self._value(owner, scope), index, scope)
            case ast.Call():
                return self._call(node, scope)
        return None

    def _values(self, nodes: Sequence[ast.expr], scope: _Scope) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                inner = self._value(node.value, scope)
                values += inner if isinstance(inner, list) else [None, None]  # The batch and the sequence.
            else:
                values.append(self._value(node, scope))
        return values

    def _combine(self, left: Any, sign: ast.operator, right: Any) -> Any:
        if isinstance(sign, ast.MatMult):
            return self._project(right, -1)
        if outputs := next((side for side in (left, right) if isinstance(side, _Outputs)), None):
            return outputs
        if isinstance(right, list):
            if isinstance(sign, ast.Mult):
                return right * min(_size(left) or 0, _PART_COUNTS.stop)
            return (left if isinstance(left, list) else [None, None]) + right
        first, second = _size(left), _size(right)
        size = (
            _ARITHMETIC[type(sign)](first, second) if first and second and type(sign) in _ARITHMETIC else None
        )
        written = [side.parts for side in (left, right) if isinstance(side, _Multiple)]
        return _Multiple(written[0], size) if written and isinstance(sign, ast.Mult) else size

    def _project(self, member: Any, dim: int = 0) -> _Outputs | None:
        """The result of calling a layer, or of a product with a weight that has its outputs along `dim`."""
        if not isinstance(member, _Member) or member.name not in self._names:
            return None
        count = count_outputs(getattr(self._module, member.name, None), dim)
        return _Outputs(member.name, count, (count,)) if count else None

    def _call(self, node: ast.Call, scope: _Scope) -> Any:
        args = self._values(node.args, scope)
        keywords = {
            keyword.arg: self._value(keyword.value, scope) for keyword in node.keywords if keyword.arg
        }
        name, owner = getattr(node.func, "attr", getattr(node.func, "id", "")), None
        if isinstance(node.func, ast.Attribute):
            if name == "forward" and isinstance(node.func.value, ast.Call):
                return self.call(name, args, keywords, is_super=True)
            owner = self._value(node.func.value, scope)
        if isinstance(owner, _Member) and not owner.name:
            found = self._project(_Member(None, name)) or self.call(name, args, keywords)
            if found is not None or count_outputs(getattr(self._module, name, None)):
                return found
        if name in ("linear", "matmul", "bmm") and len(args) > 1:
            return self._project(args[1], -2 if name == "linear" else -1)
        if not isinstance(owner, _Outputs) and args:  # `torch.split(x, ...)` is read as `x.split(...)`.
            owner, *args = args
        return self._apply(owner, name, args, keywords) if isinstance(owner, _Outputs) else None

    def _apply(self, outputs: _Outputs, name: str, args: list[Any], keywords: _Scope) -> _Outputs | None:
        last = args[-1] if args else None
        if name in ("view", "reshape"):
            return self._reshape(outputs, last if isinstance(last, list) else args)
        if name == "unflatten" and isinstance(last, list):
            axis = _size(args[0]) or -1
            later = list((outputs.axes or ())[axis:][1:]) if axis < 0 else []
            return self._reshape(outputs, [None, None, *last, *later])
        if (
            name == "rearrange"
            and isinstance(last, str)
            and (groups := re.findall(r"\((.*?)\)", last.split("->")[0]))
        ):
            return self._reshape(
                outputs, [None, None, *(keywords.get(axis, -1) for axis in groups[-1].split())]
            )
        if name in ("split", "tensor_split", "chunk") and args:
            dim = _size(keywords.get("dim", args[1] if len(args) > 1 else 0))
            parts = len(args[0]) + (name == "tensor_split") if isinstance(args[0], list) else None
            parts = _size(args[0]) if name == "chunk" else parts
            self._cut(outputs, dim in (-1, outputs.rank - 1), parts or _USUAL_PARTS)
        elif name == "unbind" and outputs.axes:
            at = next((at for at, size in enumerate(outputs.axes) if size in (2, 3)), 0)
            self._settle(outputs, outputs.axes[at], math.prod(outputs.axes[:at]))
        elif name not in ("size", "dim"):
            return outputs  # Anything else is taken to keep the order of the outputs.
        return None

    def _reshape(self, outputs: _Outputs, written: list[Any]) -> _Outputs:
        sizes = list(map(_size, written))
        axes = _last_axes(sizes, outputs.total)
        at = next((at for at, size in enumerate(written) if isinstance(size, _Multiple)), None)
        if at is not None:
            if axes and len(sizes) - at <= len(axes):
                repeats: int | None = math.prod(axes[: at - len(sizes)])
            elif (
                len(sizes) - at > 2 or at < 3
            ):  # The heads and their size follow, or only the batch precedes.
                repeats = 1
            else:
                before, after = sizes[at - 1], math.prod(size or 0 for size in sizes[at:])
                repeats = before if before and before > 0 else outputs.total // after if after > 0 else None
            self._settle(outputs, written[at].parts, repeats)
        return outputs._replace(axes=axes, rank=len(sizes))

    def _index(self, owner: Any, index: ast.expr, scope: _Scope) -> Any:
        if not isinstance(owner, _Outputs):
            return owner if isinstance(owner, _Member) else None  # One expert of a stack.
        items = index.elts if isinstance(index, ast.Tuple) else []
        taken = [at for at, item in enumerate(items) if ast.unparse(item) not in (":", "...")]
        if taken and (ast.unparse(items[0]) == "..." or len(items) == owner.rank):
            if step := _size(self._value(getattr(items[-1], "step", None), scope)):
                self._settle(owner, step, owner.total // step)
            self._cut(owner, taken[-1] == len(items) - 1, _USUAL_PARTS)
        return None

    def _cut(self, outputs: _Outputs, is_last_axis: bool, parts: int) -> None:
        """A cut that is not along the last axis leaves that one, a head's size, whole."""
        axes = outputs.axes
        self._settle(outputs, parts, math.prod(axes[: -1 if is_last_axis else -2]) if axes else None)

    def _settle(self, outputs: _Outputs, parts: int, repeats: int | None) -> None:
        fits = repeats and repeats > 0 and outputs.total % repeats == 0
        self.found.setdefault(outputs.name, Interleaving(outputs.total, parts, repeats if fits else None))


def _last_axes(sizes: list[int | None], count: int) -> tuple[int, ...] | None:
    """The last of a reshape's sizes, as many as make up `count` outputs, with a -1 among them worked out."""
    axes: list[int] = []
    for size in reversed(sizes):
        if not size or math.prod(axes) == count or (size == -1 and -1 in axes):
            break
        axes.insert(0, size)
    known = abs(math.prod(axes))
    if -1 not in axes:
        return tuple(axes) if known == count else None
    # What the -1 stands for is open if an unknown size may be one of the outputs' too.
    if count % known or len(sizes) - len(axes) > 2:
        return None
    return tuple(count // known if size == -1 else size for size in axes)


def _size(value: Any) -> int | None:
    if isinstance(value, _Multiple):
        return value.size
    return value if isinstance(value, int) else None


def _attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, _Member):
        return None
    # A property would run code, and a config may refuse a name in any way.
    if not isinstance(getattr(type(owner.value), name, None), property):
        with suppress(Exception):
            value = getattr(owner.value, name)
            return value if isinstance(value, int) else _Member(value, owner.name or name)
    return None


def _assign(target: ast.expr, value: Any, scope: _Scope) -> None:
    if isinstance(target, ast.Name):
        scope[target.id] = value
    elif isinstance(target, ast.Tuple):
        is_paired = isinstance(value, list) and len(value) == len(target.elts)
        for at, item in enumerate(target.elts):
            _assign(item, value[at] if is_paired else None, scope)


def count_outputs(member: object, dim: int = 0) -> int | None:
    """Of a layer, or of a bare weight that has them along `dim`."""
    if isinstance(member, nn.Parameter):
        return member.shape[dim] if dim and member.ndim > 1 else None
    counts = (getattr(member, name, None) for name in ("out_features", "out_channels", "nf"))
    return next((count for count in counts if isinstance(count, int)), None)


@lru_cache(maxsize=1024)
def _parse(function: FunctionType) -> ast.FunctionDef | None:
    with suppress(OSError, TypeError, SyntaxError, IndexError):
        source = inspect.getsource(function)
        # A method is indented. Unlike dedenting, this also suits one with a string that starts at the margin.
        nodes = ast.walk(ast.parse(f"if 1:\n{source}" if source[0].isspace() else source))
        return next((node for node in nodes if isinstance(node, ast.FunctionDef)), None)
    return None
