"""What a module's `forward` refers to, read from its bytecode. Nothing is run and no source is needed."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from types import CodeType, FunctionType
from typing import TypeVar

DottedName = tuple[str, ...]
"""A dotted expression, such as `self.encoder.layers` or `torch.rsqrt`. The `@` operator is `matmul`."""

_T = TypeVar("_T")

_LOADS_NAME = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_ENDS_STATEMENT = ("STORE_", "POP_TOP", "RETURN_")


def per_class(read: Callable[[type], _T]) -> Callable[[object], _T]:
    """Turn a function of a class into one of its instances, which reads each class once."""
    cached: Callable[[type], _T] = lru_cache(maxsize=1024)(read)
    return wraps(read)(lambda instance: cached(type(instance)))


@per_class
def references(cls: type) -> tuple[DottedName, ...]:
    """What `cls.forward` and the methods it calls refer to, each after the values that it is given."""
    return tuple(_follow(cls, "forward", set()))


@per_class
def operations(cls: type) -> frozenset[str]:
    """The last name of each reference, `rsqrt` for `torch.rsqrt`, with those in the functions it calls."""
    found = list(_follow(cls, "forward", set()))
    for forward in definitions(cls, "forward"):
        for name in {reference[0] for reference in found}:
            helper = forward.__globals__.get(name)
            if isinstance(helper, FunctionType):
                found += _read(inspect.unwrap(helper).__code__)
    return frozenset(reference[-1] for reference in found)


def _follow(cls: type, method: str, seen: set[str]) -> Iterator[DottedName]:
    if method not in seen:
        seen.add(method)
        yield from _inline(cls, definitions(cls, method), seen)


def _inline(cls: type, overrides: list[FunctionType], seen: set[str]) -> Iterator[DottedName]:
    if not overrides:
        return
    for reference in _read(overrides[0].__code__):
        if reference[0] == "self" and len(reference) == 2:
            yield from _follow(cls, reference[1], seen)
        elif reference[-1] == overrides[0].__name__ and reference[0] != "self":
            yield from _inline(cls, overrides[1:], seen)  # `super().forward` or `Base.forward`
        yield reference


def definitions(cls: type, method: str) -> list[FunctionType]:
    """A method without its decorators, and then those that it overrides. `nn.Module`'s own are left out."""
    members = (vars(base).get(method) for base in cls.__mro__[:-1] if base.__name__ != "Module")
    functions = (inspect.unwrap(member) for member in members if callable(member))
    return [function for function in functions if isinstance(function, FunctionType)]


def _read(code: CodeType) -> list[DottedName]:
    """Within a statement the order is reversed, since `self.head(self.norm(x))` loads `head` first."""
    found: list[DottedName] = []
    statement: list[DottedName] = []
    chained = False
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname.startswith(_ENDS_STATEMENT):
            found += reversed(statement)
            statement = []
        if step.opname.startswith(_LOADS_NAME):
            statement.append((step.argval if isinstance(step.argval, str) else step.argval[-1],))
        elif step.opname in _LOADS_ATTRIBUTE:
            owner = statement.pop() if chained and step.opname != "LOAD_SUPER_ATTR" else ("",)
            statement.append((*owner, step.argval))
        elif step.argrepr in ("@", "@=") or step.opname.endswith("MATRIX_MULTIPLY"):
            statement.append(("", "matmul"))
        elif isinstance(step.argval, CodeType):
            statement += reversed(_read(step.argval))
        chained = step.opname.startswith(_LOADS_NAME + _LOADS_ATTRIBUTE)
    return found + statement[::-1]
