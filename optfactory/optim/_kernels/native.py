"""Numba's disk cache, and calling a C function by its address."""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def compile_cached(compiler: Callable[..., Any], function: Any, *inputs: object) -> Any:
    """Compile through Numba's disk cache, or without it where it cannot be written or is damaged.

    Numba files a function under its name, and looks for changes only in that function's own file. So the
    name gets a digest of the `inputs`: the other modules and the values that go into the code.
    """
    inputs = (sys.modules[__name__], *inputs)
    texts = [inspect.getsource(item) if inspect.ismodule(item) else repr(item) for item in inputs]
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ += "_" + hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    try:
        return compiler(cache=True)(named)
    except Exception:  # A fault that is not the cache's comes up again.
        return compiler(cache=False)(named)


def _declare_call(context: Any, dtype: Any, address: Any, arguments: Any) -> Any:
    result = types.void if dtype == types.none else dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        values = [builder.extract_value(operands[2], index) for index in range(len(arguments))]
        function = ir.FunctionType(context.get_value_type(result), [value.type for value in values])
        return builder.call(builder.inttoptr(operands[1], function.as_pointer()), values)

    return result(dtype, types.int64, arguments), generate


call: Any = intrinsic(_declare_call)
"""`call(dtype, address, arguments)` calls the C function at `address`, whose result is of `dtype`, or None."""
