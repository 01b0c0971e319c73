"""What happens to one element in a step, written once for every back end.

These functions are ordinary torch code, and the reference back end calls them on tensors. The fused back ends
compile the same source with their own versions of the primitives. So everything below the primitives may
use only what torch, `Lanes` and Triton all support: operators, tuples and calls within this module.
Triton's `/` is approximate, so a formula divides with `divide`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, divide, lerp, maximum, sign, sqrt, where

Values = tuple[Tensor, ...]
Coefficients = tuple[float, ...]
GRAD_SCALE = 2
"""The index of the coefficient that multiplies the gradient."""


class Formula(NamedTuple):
    """An update function, with what a back end must know to call it."""

    update: Callable[[Values, Coefficients], Values]
    """From `(grad, weight, *moments)` to the new `(weight, *moments)`."""
    moments: tuple[str, ...]
    """The moments' keys in a parameter's state. `_codes.moment` declares how each is coded in eight bits."""
    coefficients: int
    """How many `update` takes. The first three are `keep` (weight decay multiplies the weight by it), `lr`, and
    the gradient's multiplier, which carries clipping and `maximize`."""
    measure: Callable[[Values, Coefficients], Tensor] | None = None
    """Takes the same arguments as `update`. The optimizer gets the norm of its result before updating."""


# Primitives, beside the six imported from torch.


def to_bits(value: Tensor) -> Tensor:
    return value.view(torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


# Updates.


def lion(values: Values, coefficients: Coefficients) -> Values:
    grad, weight, exp_avg = values
    keep, lr, scale, mix1, mix2 = coefficients
    grad = grad * scale
    return weight * keep - lr * sign(lerp(exp_avg, grad, mix1)), lerp(exp_avg, grad, mix2)


def adam(values: Values, coefficients: Coefficients) -> Values:
    grad, weight, exp_avg, exp_avg_sq = values
    keep, lr, scale, beta1, mix1, beta2, mix2, unbias1, unbias2, eps = coefficients
    grad = grad * scale
    exp_avg = exp_avg * beta1 + grad * mix1
    exp_avg_sq = exp_avg_sq * beta2 + grad * mix2 * grad
    direction = adam_direction(exp_avg, exp_avg_sq, unbias1, unbias2, eps)
    return weight * keep - lr * direction, exp_avg, exp_avg_sq


def amsgrad(values: Values, coefficients: Coefficients) -> Values:
    grad, weight, exp_avg, exp_avg_sq, peak = values
    keep, lr, _, _, _, _, _, unbias1, unbias2, eps = coefficients
    _unused, exp_avg, exp_avg_sq = adam((grad, weight, exp_avg, exp_avg_sq), coefficients)
    peak = maximum(peak, exp_avg_sq)
    direction = adam_direction(exp_avg, peak, unbias1, unbias2, eps)
    return weight * keep - lr * direction, exp_avg, exp_avg_sq, peak


def adam_direction(first: Tensor, second: Tensor, unbias1: float, unbias2: float, eps: float) -> Tensor:
    return divide(first * unbias1, sqrt(second) * unbias2 + eps)


def sgd(values: Values, coefficients: Coefficients) -> Values:
    grad, weight = values
    keep, lr, scale = coefficients
    return (weight * keep - lr * (grad * scale),)


def heavy_ball(values: Values, coefficients: Coefficients) -> Values:
    grad, weight, velocity = values
    keep, lr, scale, momentum, mix = coefficients
    grad = grad * scale
    velocity = velocity * momentum + grad * mix
    return weight * keep - lr * velocity, velocity


def nesterov(values: Values, coefficients: Coefficients) -> Values:
    grad, weight, velocity = values
    keep, lr, scale, momentum, mix = coefficients
    grad = grad * scale
    velocity = velocity * momentum + grad * mix
    return weight * keep - lr * (grad + velocity * momentum), velocity


# Measures.


def gradient(values: Values, coefficients: Coefficients) -> Tensor:
    return values[0] * coefficients[2]


def next_moment(values: Values, coefficients: Coefficients) -> Tensor:
    return lion(values, coefficients)[1]


# Rounding to bfloat16, which is the upper half of a float32.


STEP_STRIDE = 0x9E3779B1
"""An element's counter is its index, plus this for each step."""


PLACE_STRIDE = 0x61C88646
"""An even number close to 2**32 over the golden ratio squared, whose multiples lie far apart."""


def hashed(counter: Tensor, weight: Tensor) -> Tensor:
    """Thirty-two random bits from an int32 counter. Mixing in `weight` makes them differ between tensors."""
    bits = counter + to_bits(weight)
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97


def random_bits(counter: Tensor, weight: Tensor) -> Tensor:
    """Sixteen random bits for each element, from its own counter and weight."""
    return (hashed(counter, weight) >> 16) & 0xFFFF


def block_bits(first_hash: Tensor, place: Tensor) -> Tensor:
    """Sixteen random bits for each `place` in a block of eight-bit state, from `hashed` of its first element.

    That step is bound by arithmetic, and a hash for each element would add about a sixth to its time on a CPU.
    Each place multiplies the hash by an odd number of its own, so its bits are as uniform as the hash. Adding a
    number instead would keep two places the same distance apart in every step, and correlate their rounding errors.
    """
    return ((first_hash * (place * PLACE_STRIDE + 1)) >> 16) & 0xFFFF


def nearest_bits(value: Tensor) -> Tensor:
    """What to use in place of random bits to round to the nearest value, and ties to the even one."""
    return ((to_bits(value) >> 16) & 1) + 0x7FFF


def upper_half(value: Tensor, noise: Tensor) -> Tensor:
    """The bits of a bfloat16, after `noise` is added to the lower half.

    A NaN gets no noise, which could carry into the sign. Arithmetic gives quiet NaNs, whose upper half is a NaN too.
    """
    return (to_bits(value) + where(value == value, noise, 0)) >> 16
