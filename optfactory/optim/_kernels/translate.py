"""Hand plain Python functions to a compiler, with some of their global names given other meanings."""

from __future__ import annotations

import dis
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any


def translate(function: Any, names: Mapping[str, object], jit: Callable[[Any], object]) -> Any:
    """A copy of `function` for a compiler, in which `names` stand in for its globals.

    The Python functions that it calls by name are translated likewise, and passed through `jit`. That is
    how one source for the arithmetic serves every back end, and one kernel every formula.
    """
    scope = {**function.__globals__, **names}
    for name in {op.argval for op in dis.get_instructions(function) if op.opname == "LOAD_GLOBAL"}:
        callee = scope.get(name)
        if isinstance(callee, FunctionType):
            scope[name] = jit(translate(callee, names, jit))
    copy = FunctionType(function.__code__, scope)
    copy.__annotations__ = function.__annotations__  # They tell Triton which arguments are constants.
    return copy
