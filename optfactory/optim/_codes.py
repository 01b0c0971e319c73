"""The arithmetic of eight-bit moments, written once for every back end, under the rules of `_arithmetic`.

A float32's bits, read as an integer, are nearly the logarithm of its magnitude. A code counts equal steps of that
integer up from its block's floor, so small and large elements have the same relative error. A linear code would give
Adam a second moment of zero, or a first moment far too large, wherever gradients differ by orders of magnitude.

Each block takes the finest of four steps with which its codes reach from its smallest element to its largest:
32, 16, 8 or 4 to an octave. Steps start at powers of two, between which the bits are linear in the value, so
stochastic rounding has no bias. The block's scale is the bfloat16 of its floor, with the step in the last two bits.
Adam's step does have a bias, since it divides by the root of a noisy moment: up to 3% with the coarsest step.

A moment that is applied directly, like SGD's and Muon's, gets a linear code, whose total error is a quarter as large.
Muon would magnify the error, since it raises a matrix's small singular values to the size of its large ones.
For a linear code, the block's scale is the bfloat16 of one step.

In every kind of code, 0 is zero and one code marks what is not finite. Codes and values that need no special case
are called ordinary: the finite ones, except for zero and what lies below the first step of a logarithmic code.
"""

from __future__ import annotations

from torch import Tensor, divide, where

from optfactory.optim._arithmetic import from_bits, to_bits

BLOCK = 128
"""The most elements that share a scale."""

Kind = int
SQUARE, SIGNED, LINEAR = range(3)
"""The first is a uint8, and the others are int8."""
_KINDS: dict[str, Kind] = {}

SIZE_BITS, INFINITY, NAN, SIGN_BIT = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, -0x80000000
OCTAVE = 1 << 23
FINEST = 18
"""The finest step is 2 to this power, which leaves 5 of a float32's 23 bits of mantissa."""
SIGNED_NOT_FINITE, SQUARE_NOT_FINITE = -128, 255
BITS_OF_128 = 0x43000000
"""From 128 to 256, the low sixteen bits of a float32 are its fraction. That turns floats into integers and back."""


def moment(name: str, kind: Kind) -> str:
    """Declare how a formula's moment is coded. A checkpoint holds only the name, so a name has one kind."""
    if _KINDS.setdefault(name, kind) != kind:
        raise ValueError(
            f"Another formula codes its {name} in another way. Give this moment a name of its own."
        )
    return name


def kind_of(name: str) -> Kind:
    """A moment that was not declared gets the code that suits any values."""
    return _KINDS.get(name, SIGNED)


def size_bits(value: Tensor) -> Tensor:
    return to_bits(value) & SIZE_BITS


def upper_bound(value: Tensor) -> Tensor:
    """`choose_scale` takes a block's maximum of this. Inf and NaN overflow to negative, and so are ignored."""
    return size_bits(value) + OCTAVE


def lower_bound(value: Tensor) -> Tensor:
    """`choose_scale` takes a block's minimum of this. All but zero overflow to negative, so zeros are ignored."""
    return size_bits(value) + SIZE_BITS


def choose_scale(upper: Tensor, lower: Tensor, kind: Kind) -> Tensor:
    """The scale's sixteen bits. All are zero for a block of zeros."""
    largest = where(upper > OCTAVE, upper - OCTAVE, 0)
    if kind == LINEAR:
        scale = (to_bits(from_bits(largest) * (1 / 127)) + 0xFFFF) >> 16
    else:
        codes = 127 if kind == SIGNED else 254
        reach = (codes - 3) << FINEST  # Either end may be rounded outwards.
        span = largest - (lower - SIZE_BITS)
        coarser = span * 0
        coarser = where(span > reach, coarser + 1, coarser)
        coarser = where(span > 2 * reach, coarser + 1, coarser)
        coarser = where(span > 4 * reach, coarser + 1, coarser)
        shift = coarser + FINEST
        floor = ((largest - 1) >> shift) + 1 - codes
        scale = ((where(floor > 0, floor, 0) << shift) >> 16) | coarser
    return scale


def encode(value: Tensor, scale: Tensor, noise: Tensor, kind: Kind) -> Tensor:
    """The code as an int32. `noise` is a 16-bit fraction of a step, which is added before rounding down.

    Below the floor, a signed moment becomes zero and a square the smallest code, so the update can only shrink.
    """
    size = size_bits(value)
    code = count_steps(size, scale, noise, kind)
    if kind == SQUARE:
        code = where(code > 1, code, 1)
        code = where(size < INFINITY, where(size > 0, code, 0), SQUARE_NOT_FINITE)
    else:
        code = where(code > 0, code, 0)
        code = with_sign(code, value)
        code = where(size < INFINITY, code, SIGNED_NOT_FINITE)
    return code


def encode_ordinary(value: Tensor, scale: Tensor, noise: Tensor, kind: Kind) -> Tensor:
    """The same as `encode`, for a block that passes `has_ordinary_values`."""
    code = count_steps(ordinary_size(value, kind), scale, noise, kind)
    return code if kind == SQUARE else with_sign(code, value)


def count_steps(size: Tensor, scale: Tensor, noise: Tensor, kind: Kind) -> Tensor:
    """How many steps a size lies above its block's floor, which is negative if it lies below."""
    if kind == LINEAR:
        steps = divide(from_bits(size), from_bits(scale << 16))
        count = (to_bits(steps + 128.0) - BITS_OF_128 + noise) >> 16
        count = where(scale > 0, where(count < 127, count, 127), 0)
    else:
        shift = (scale & 3) + FINEST
        count = (size - ((scale >> 2) << FINEST) + (noise << (shift - 16))) >> shift
    return count


def with_sign(count: Tensor, value: Tensor) -> Tensor:
    return where(to_bits(value) < 0, 0 - count, count)


def decode(code: Tensor, scale: Tensor, kind: Kind) -> Tensor:
    """What was not finite comes back as NaN, or as infinity if it is a square."""
    bits = to_bits(decode_ordinary(code, scale, kind))
    if kind == SQUARE:
        bits = where(code == SQUARE_NOT_FINITE, INFINITY, bits)
    else:
        bits = where(code == SIGNED_NOT_FINITE, NAN, bits)
    return from_bits(where(code == 0, 0, bits))


def decode_ordinary(code: Tensor, scale: Tensor, kind: Kind) -> Tensor:
    size = code if kind == SQUARE else where(code < 0, 0 - code, code)
    if kind == LINEAR:
        bits = to_bits((from_bits((size << 16) + BITS_OF_128) - 128.0) * from_bits(scale << 16))
    else:
        bits = (size << ((scale & 3) + FINEST)) + ((scale >> 2) << FINEST)
    return from_bits(bits if kind == SQUARE else bits | (code & SIGN_BIT))


# What lets a kernel take `decode_ordinary` and `encode_ordinary` for a whole block.


def is_ordinary(code: Tensor, kind: Kind) -> Tensor:
    is_finite = code != (SQUARE_NOT_FINITE if kind == SQUARE else SIGNED_NOT_FINITE)
    return is_finite if kind == LINEAR else is_finite & (code != 0)


def ordinary_size(value: Tensor, kind: Kind) -> Tensor:
    """`size_bits` for an ordinary value. A square has no sign to clear, and if it has one, the result is negative."""
    return to_bits(value) if kind == SQUARE else size_bits(value)


def has_ordinary_values(largest: Tensor, smallest: Tensor, scale: Tensor, kind: Kind) -> Tensor:
    """Whether a block with these extremes of `ordinary_size` gets only ordinary codes, whatever the noise."""
    answer = largest < INFINITY
    if kind != LINEAR:
        answer = answer & (smallest > 0) & (count_steps(smallest, scale, scale * 0, kind) > 0)
    return answer
