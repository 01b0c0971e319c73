"""Numba's disk cache, and calling a C function by its address."""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic


def compile_cached(compiler: Callable[..., Any], function: Any, *inputs: object) -> Any:
    """Compile through Numba's disk cache, or without it where it cannot be written. Damaged files are made anew.

    Numba keys its cache by function name, and looks for changes only in that function's own file. So the
    name gets a digest of the `inputs`: the other modules and the values that go into the code.
    """
    inputs = (sys.modules[__name__], *inputs)
    texts = [inspect.getsource(item) if inspect.ismodule(item) else repr(item) for item in inputs]
    named = FunctionType(function.__code__, function.__globals__)
    digest = _digest(repr(texts).encode())
    named.__qualname__ += f"_{digest}"
    try:
        folder = Path(FunctionCache(named).cache_path)
        for file in _cache_files(folder, digest):
            if not _seal(file).exists():
                file.unlink(missing_ok=True)
        compiled = compiler(cache=True)(named)
    except Exception:  # If the cache was not the cause, this raises again.
        return compiler(cache=False)(named)
    with suppress(OSError):
        for file in _cache_files(folder, digest):
            _seal(file).touch()
    return compiled


def _cache_files(folder: Path, digest: str) -> list[Path]:
    """This Python's index and data files for one function."""
    return list(folder.glob(f"*_{digest}-*.py{sys.version_info[0]}{sys.version_info[1]}*.nb[ic]"))


def _seal(file: Path) -> Path:
    """The path of an empty marker named after the file's hash. Numba has no checksum, and would run damaged code."""
    return file.with_name(f"{file.name}.{_digest(file.read_bytes())}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _declare_call(context: Any, dtype: Any, address: Any, arguments: Any) -> Any:
    result = types.void if dtype == types.none else dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        values = [builder.extract_value(operands[2], index) for index in range(len(arguments))]
        function = ir.FunctionType(context.get_value_type(result), [value.type for value in values])
        return builder.call(builder.inttoptr(operands[1], function.as_pointer()), values)

    return result(dtype, types.int64, arguments), generate


call: Any = intrinsic(_declare_call)
"""`call(dtype, address, arguments)` calls the C function at `address`, whose result is of `dtype`, or None."""
