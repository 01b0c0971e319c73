"""How a moment is stored in a parameter's state: as one tensor, or as eight-bit codes and their block scales.

Codes and scales have their own keys, such as `exp_avg_codes`. Under `exp_avg`, `torch.distributed.checkpoint` would
cast the codes into a float32 moment, and other programs would mistake them for values.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optfactory._runtime.ranks import is_dtensor, is_flat_shard
from optfactory.optim._blocks import CODE_DTYPES, SCALE_DTYPE, decoded, encode_into, scales_shape
from optfactory.optim._codes import BLOCK, SIGNED_NOT_FINITE, SQUARE, SQUARE_NOT_FINITE, kind_of
from optfactory.optim._options import Group, State
from optfactory.optim._shards import local_values, placed_like, shards_by_dim
from optfactory.optim._slices import slices

CODES, SCALES = "_codes", "_scales"
"""The suffixes that these two keys add to the moment's key."""


def moment_dtype(key: str, group: Group, weight: torch.dtype, is_coded: bool) -> torch.dtype:
    name = None if weight.is_complex else group["state_dtype"]
    if name != "int8":
        return getattr(torch, name) if name else weight
    if is_coded:
        return _code_dtype(key)
    # With float64 weights, bfloat16 is not rounded stochastically, so a slowly changing moment would get stuck.
    return torch.float32 if weight == torch.float64 else torch.bfloat16


def takes_codes(param: Tensor) -> bool:
    """Whether `param` can have eight-bit state: it has rows (see `_blocks`), and no block spans two shards."""
    shape = scales_shape(param.shape)
    if shape is None or param.is_complex() or is_flat_shard(param):
        return False
    row = len(shape) - 1
    return not is_dtensor(param) or all(
        dim < row or (dim == row and param.shape[dim] % (shards * BLOCK) == 0)
        for dim, shards in shards_by_dim(param).items()
    )


def nbytes(dtype: torch.dtype, shape: Sequence[int]) -> int:
    scales = scales_shape(tuple(shape)) if dtype in CODE_DTYPES else None
    return math.prod(shape) * dtype.itemsize + (math.prod(scales) * SCALE_DTYPE.itemsize if scales else 0)


def coded_keys(state: Mapping[str, Any]) -> list[str]:
    """The moments that `state` has as codes and scales."""
    stems = (key.removesuffix(CODES) for key in state if isinstance(key, str) and key.endswith(CODES))
    return [stem for stem in stems if stem + SCALES in state]


def by_moment(state: Mapping[str, Any]) -> State:
    """`state` with codes under their moment's key and no scales. Only for inspecting keys, shapes and dtypes."""
    plain = dict(state)
    for key in coded_keys(state):
        plain[key] = plain.pop(key + CODES)
        del plain[key + SCALES]
    return plain


def wrong_codes(state: Mapping[str, Any], param: Tensor) -> str:
    """What is wrong with the codes and scales in the saved state of `param`, if anything is."""
    for key in coded_keys(state):
        parts = (
            (key + CODES, _code_dtype(key), param.shape),
            (key + SCALES, SCALE_DTYPE, scales_shape(param.shape)),
        )
        for name, dtype, shape in parts:
            if getattr(state[name], "dtype", None) != dtype:
                return f"{name} has been cast to {getattr(state[name], 'dtype', type(state[name]).__name__)}"
            if state[name].shape != shape:
                return f"{name} is {tuple(state[name].shape)}, where {shape and tuple(shape)} is needed"
    return ""


def zeros(key: str, dtype: torch.dtype, param: Tensor) -> State:
    if dtype not in CODE_DTYPES:
        return {key: torch.zeros_like(param, dtype=dtype)}
    whole, local = scales_shape(param.shape), local_values(param)
    assert whole
    dim = len(whole) - 1
    shape = (*local.shape[:dim], -(-math.prod(local.shape[dim:]) // BLOCK))
    scales = torch.zeros(shape, dtype=SCALE_DTYPE, device=local.device)
    if is_dtensor(param):
        strides = torch.empty(whole, device="meta").stride()
        scales = type(param.data).from_local(  # type: ignore[attr-defined]
            scales, param.device_mesh, param.placements, shape=torch.Size(whole), stride=strides
        )
        scales = scales.to(local.device)  # Offloaded weights are not on the mesh's device.
    return {key + CODES: torch.zeros_like(param, dtype=dtype), key + SCALES: scales}


@torch.no_grad()
def converted(saved: State, key: str, dtype: torch.dtype, param: Tensor) -> State:
    """A moment of `saved` in `dtype`, on the device of `param` and laid out like it."""
    if key not in coded_keys(saved):
        if dtype not in CODE_DTYPES:
            return {key: laid_out_like(saved[key].to(param.device, dtype), param)}
        state = zeros(key, dtype, param)
        moment, codes, scales = map(local_values, (placed_like(saved[key], param), *state.values()))
        for part in slices(moment.shape):
            encode_into(key, part.of(codes), part.of_scales(scales, codes.shape), part.of(moment))
        return state
    # Where the shards of `param` cut through blocks, the moment is decoded whole.
    holder = param if takes_codes(param) else torch.empty(0, device=param.device)
    codes, scales = (placed_like(saved[key + suffix], holder) for suffix in (CODES, SCALES))
    if dtype in CODE_DTYPES:
        return {key + CODES: laid_out_like(codes, param), key + SCALES: scales.contiguous()}
    moment = torch.empty_like(codes, dtype=dtype)
    codes, scales, values = map(local_values, (codes, scales, moment))
    for part in slices(codes.shape):
        part.of(values).copy_(decoded(key, part.of(codes), part.of_scales(scales, codes.shape)))
    return {key: laid_out_like(placed_like(moment, param), param)}


def without_codes(state: State, param: Tensor, but: Container[str] = ()) -> State:
    """`state` with ordinary moments in the dtype of `param`."""
    plain = by_moment(state)
    for key in coded_keys(state):
        if key not in but:
            plain |= converted(state, key, param.dtype, param)
    return plain


def local_moment(state: State, key: str) -> Tensor:
    """This rank's values of a moment, however they are kept."""
    if key in state:
        return local_values(state[key])
    return decoded(key, local_values(state[key + CODES]), local_values(state[key + SCALES]))


def has_non_finite_mark(codes: Tensor) -> Tensor:
    """A scalar on their device: whether any of the codes stands for NaN or infinity."""
    return codes.min() == SIGNED_NOT_FINITE if codes.is_signed() else codes.max() == SQUARE_NOT_FINITE


def _code_dtype(key: str) -> torch.dtype:
    return torch.uint8 if kind_of(key) == SQUARE else torch.int8


def laid_out_like(moment: Tensor, param: Tensor) -> Tensor:
    """A kernel needs a moment's elements in the same order in memory as its weight's."""
    if moment.stride() == param.stride():
        return moment
    return torch.empty_like(param, dtype=moment.dtype).copy_(moment)
