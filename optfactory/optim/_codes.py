"""The arithmetic of eight-bit moments, written once for every back end, under the rules of `_arithmetic`.

A float32's bits, read as an integer, are nearly the logarithm of its size. A code counts equal steps of that
integer up from its block's floor, so a small element is as exact, in proportion, as a large one. A linear code
would give Adam a second moment of zero, or a first moment far too large, wherever gradients differ by decades.

Each block takes the finest of four steps with which its codes reach from its smallest element to its largest:
32, 16, 8 or 4 to an octave. Steps start at powers of two, between which the bits are linear in the value, so
stochastic rounding has no bias. The block's scale is the bfloat16 of its floor, with the step in the last two bits.

An int8 code is `signed`. A uint8 code is for squares. In both, 0 is zero and one code marks what is not finite.
"""

from __future__ import annotations

from torch import Tensor, where

from optfactory.optim._arithmetic import from_bits, to_bits

BLOCK = 128
"""The most elements that share a scale."""

SIZE_BITS, INFINITY, NAN, SIGN_BIT = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, -0x80000000
OCTAVE = 1 << 23
FINEST = 18
"""The finest step is 2 to this power, which leaves 5 of a float32's 23 bits of mantissa."""
SIGNED_NOT_FINITE, SQUARE_NOT_FINITE = -128, 255


def upper_bound(value: Tensor) -> Tensor:
    """A block's scale needs the largest of these. What is not finite wraps round to the bottom, and does not count."""
    return (to_bits(value) & SIZE_BITS) + OCTAVE


def lower_bound(value: Tensor) -> Tensor:
    """And the smallest of these. All sizes but zero wrap round to the bottom, so a zero does not count."""
    return (to_bits(value) & SIZE_BITS) + SIZE_BITS


def choose_scale(upper: Tensor, lower: Tensor, signed: bool) -> Tensor:
    """The scale's sixteen bits. All are zero for a block of zeros."""
    codes = 127 if signed else 254
    reach = (codes - 3) << FINEST  # Either end may be rounded outwards.
    largest = where(upper > OCTAVE, upper - OCTAVE, 0)
    span = largest - (lower - SIZE_BITS)
    coarser = span * 0
    coarser = where(span > reach, coarser + 1, coarser)
    coarser = where(span > 2 * reach, coarser + 1, coarser)
    coarser = where(span > 4 * reach, coarser + 1, coarser)
    shift = coarser + FINEST
    floor = ((largest - 1) >> shift) + 1 - codes
    return ((where(floor > 0, floor, 0) << shift) >> 16) | coarser


def encode(value: Tensor, scale: Tensor, noise: Tensor, signed: bool) -> Tensor:
    """The code as an int32. `noise` is sixteen bits, the share of a step that is added before rounding down.

    Below the floor, a signed moment becomes zero and a square the smallest code, so the update can only shrink.
    """
    bits, shift = to_bits(value), (scale & 3) + FINEST
    size = bits & SIZE_BITS
    code = (size - ((scale >> 2) << FINEST) + (noise << (shift - 16))) >> shift
    if signed:
        code = where(code > 0, code, 0)
        code = where(size < INFINITY, where(bits < 0, 0 - code, code), SIGNED_NOT_FINITE)
    else:
        code = where(size > 0, where(code > 1, code, 1), 0)
        code = where(size < INFINITY, code, SQUARE_NOT_FINITE)
    return code


def decode(code: Tensor, scale: Tensor, signed: bool) -> Tensor:
    """What was not finite comes back as NaN, or as infinity if it is a square."""
    floor, shift = (scale >> 2) << FINEST, (scale & 3) + FINEST
    if signed:
        size = where(code < 0, 0 - code, code)
        bits = where(code == SIGNED_NOT_FINITE, NAN, ((size << shift) + floor) | (code & SIGN_BIT))
    else:
        bits = where(code == SQUARE_NOT_FINITE, INFINITY, (code << shift) + floor)
    return from_bits(where(code == 0, 0, bits))
