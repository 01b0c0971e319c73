"""Vectors whose operators write LLVM instructions, so that running a formula on them compiles it.

LLVM maps a vector of any length onto the registers that the processor has. Its own vectorizer would not
do: it gives up on a loop that prefetches, and leaves half of each AVX-512 register of an Intel unused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from optfactory.optim._kernels.translate import translate

FLOAT, INT, HALF, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)


def _operator(on_floats: str | None, on_ints: str | None, *how: str) -> Callable[..., Lanes]:
    """Make an operator method that emits the instruction `on_floats` or `on_ints`, by the element type."""

    def method(self: Lanes, other: Lanes | float, **options: Any) -> Lanes:
        name = on_floats if self.vector.type.element == FLOAT else on_ints
        return self.apply(str(name), *how, self.vector, self.like(other).vector, **options)

    return method


def _reflected(method: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda self, other: method(self.like(other), self)


@dataclass(eq=False)
class Lanes:
    """A vector of float32, of int32 or of truth values, in the function that `builder` is writing."""

    builder: Any
    vector: Any

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", None)
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, (__add__, __sub__, __mul__, __truediv__))
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")
    __lshift__ = _operator(None, "shl")
    __rshift__ = _operator(None, "ashr")
    __lt__ = _operator("fcmp_ordered", "icmp_signed", "<")
    __le__ = _operator("fcmp_ordered", "icmp_signed", "<=")
    __ge__ = _operator("fcmp_ordered", "icmp_signed", ">=")
    __gt__ = _operator("fcmp_ordered", "icmp_signed", ">")
    __eq__ = _operator("fcmp_ordered", "icmp_signed", "==")  # type: ignore[assignment]
    __ne__ = _operator("fcmp_unordered", "icmp_signed", "!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value or a coefficient, but it can use `where`")

    def __neg__(self) -> Lanes:
        return self * -1

    @property
    def width(self) -> int:
        return int(self.vector.type.count)

    @classmethod
    def filled(cls, builder: Any, scalar: Any, width: int) -> Lanes:
        blank = ir.VectorType(scalar.type, width)(ir.Undefined)
        first = builder.insert_element(blank, scalar, INT(0))
        return cls(builder, builder.shuffle_vector(first, blank, ir.VectorType(INT, width)(None)))

    @classmethod
    def counting(cls, builder: Any, first: Any, width: int) -> Lanes:
        """`first`, `first + 1` and so on, as int32, from an int64."""
        offsets = cls(builder, ir.VectorType(INT, width)(list(range(width))))
        return cls.filled(builder, builder.trunc(first, INT), width) + offsets

    @classmethod
    def load(cls, builder: Any, pointer: Any, width: int) -> Lanes:
        """The `width` elements from `pointer` on."""
        address = builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, width).as_pointer())
        return cls(builder, builder.load(address, align=1))

    def store(self, pointer: Any) -> None:
        self.builder.store(self.vector, self.builder.bitcast(pointer, self.vector.type.as_pointer()), align=1)

    def repeated(self, width: int) -> Lanes:
        """The first lane, `width` times."""
        return Lanes.filled(self.builder, self.builder.extract_element(self.vector, INT(0)), width)

    def like(self, other: Lanes | float) -> Lanes:
        """`other` as lanes of this type. A number stands for itself in each lane."""
        return other if isinstance(other, Lanes) else Lanes(self.builder, self.vector.type(other))

    def apply(self, instruction: str, *operands: Any, **options: Any) -> Lanes:
        return Lanes(self.builder, getattr(self.builder, instruction)(*operands, **options))

    def cast(self, instruction: str, element: Any) -> Lanes:
        return self.apply(instruction, self.vector, ir.VectorType(element, self.vector.type.count))

    def depends_on(self, value: Any) -> bool:
        """Whether LLVM's `value` goes into these lanes."""
        seen, pending = set(), [self.vector]
        while pending:
            if id(operand := pending.pop()) not in seen:
                seen.add(id(operand))
                pending += getattr(operand, "operands", ())
        return id(value) in seen

    def larger(self, other: Lanes) -> Lanes:
        return _where(self > other, self, other)

    def smaller(self, other: Lanes) -> Lanes:
        return _where(self < other, self, other)

    def reduced(self, how: str) -> Lanes:
        """One lane from all these integers, by LLVM's reduction of that name."""
        scalar = _call(self.builder, f"llvm.vector.reduce.{how}.v{self.width}i32", INT, self.vector)
        return Lanes.filled(self.builder, scalar, 1)

    def all(self) -> Any:
        """Whether these truth values hold in every lane, as a scalar."""
        return _call(self.builder, f"llvm.vector.reduce.and.v{self.width}i1", ir.IntType(1), self.vector)

    def add_to(self, scalar: Any) -> Any:
        """`scalar` plus each lane in turn."""
        for lane in range(self.vector.type.count):
            scalar = self.builder.fadd(scalar, self.builder.extract_element(self.vector, INT(lane)))
        return scalar


def prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a line of memory to be cached. Any address will do: this cannot fault."""
    for_reading, into_every_cache, as_data = INT(0), INT(3), INT(1)
    operands = builder.bitcast(pointer, cgutils.voidptr_t), for_reading, into_every_cache, as_data
    _call(builder, "llvm.prefetch", ir.VoidType(), *operands)


def reload_later(builder: Any, pointer: Any) -> None:
    """Make LLVM forget what it has loaded through `pointer`. This is empty assembly, which suits any processor."""
    signature = ir.FunctionType(ir.VoidType(), [pointer.type])
    builder.asm(signature, "", "r,~{memory}", [pointer], side_effect=True)


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


# The primitives of `_arithmetic`, with torch's treatment of roundings and NaNs.


def _lerp(start: Lanes, end: Lanes, weight: Lanes) -> Lanes:
    """From the nearer end and with one rounding, so that Lion's signs agree with torch's."""
    near_start = weight < 0.5
    product = _where(near_start, weight, weight - 1).__mul__(end - start, flags=["contract"])
    return product.__add__(_where(near_start, start, end), flags=["contract"])


def _maximum(one: Lanes, other: Lanes) -> Lanes:
    return _where((one > other) | (one != one), one, other)


def _sign(value: Lanes) -> Lanes:
    return (value > 0).cast("uitofp", FLOAT) - (value < 0).cast("uitofp", FLOAT)


def _sqrt(value: Lanes) -> Lanes:
    name = f"llvm.sqrt.v{value.vector.type.count}f32"
    return Lanes(value.builder, _call(value.builder, name, value.vector.type, value.vector))


def _to_bits(value: Lanes) -> Lanes:
    return value.cast("bitcast", INT)


def _from_bits(bits: Lanes) -> Lanes:
    return bits.cast("bitcast", FLOAT)


def _where(condition: Lanes, one: Lanes | float, other: Lanes | float) -> Lanes:
    model = next((x for x in (one, other) if isinstance(x, Lanes)), condition.cast("uitofp", FLOAT))
    return condition.apply("select", condition.vector, model.like(one).vector, model.like(other).vector)


_PRIMITIVES = {
    "divide": lambda one, other: one / other,
    "from_bits": _from_bits,
    "lerp": _lerp,
    "maximum": _maximum,
    "sign": _sign,
    "sqrt": _sqrt,
    "to_bits": _to_bits,
    "where": _where,
}


def on_lanes(function: Any, *arguments: Any) -> Any:
    """Call a function of `_arithmetic` or `_codes`, which writes its instructions."""
    return translate(function, _PRIMITIVES, jit=lambda callee: callee)(*arguments)
