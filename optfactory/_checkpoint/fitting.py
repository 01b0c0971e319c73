"""Put a checkpoint into the live optimizer's order, and have the class load that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.groups import Algorithms
from optfactory._algorithms.traits import Traits
from optfactory._checkpoint.reading import Checkpoint, SavedParam
from optfactory._checkpoint.record import CHECKPOINT
from optfactory._runtime.ranks import is_dtensor
from optfactory._spec.keys import RESERVED_GROUP_KEYS
from optfactory.optim._base import BaseOptimizer
from optfactory.optim._groups import entries
from optfactory.optim._mixed import member_for
from optfactory.optim._moments import laid_out_like
from optfactory.optim._options import Group, State
from optfactory.optim._shards import placed_like


def traits_as_saved(group: Group, saved: Group, algorithms: Algorithms) -> Traits:
    """Those of the live group's algorithm, under the saved group's options."""
    traits = algorithms.traits(
        group | {key: value for key, value in saved.items() if key not in RESERVED_GROUP_KEYS}
    )
    try:
        traits.defaults  # noqa: B018  # The constructor is tried here.
    except (ValueError, TypeError) as error:
        raise CHECKPOINT.error(f"{algorithms.name(group)} refuses its settings: {error}") from error
    return traits


def has_other_algorithm(saved: SavedParam, algorithm: str) -> bool:
    """A library may move a class between its modules, so only the ends of an import path count."""
    now, then = algorithm.split("."), saved.group.get("optimizer", algorithm).split(".")
    return (then[0], then[-1]) != (now[0], now[-1])


def fitted(
    checkpoint: Checkpoint, states: Mapping[str, State], groups: Sequence[Group], algorithms: Algorithms
) -> StateDict:
    """A state dict of `groups`, which still hold the live parameters, with the `states` of those that have one."""
    listed = {param.key for param in checkpoint.params}
    state = {key: value for key, value in checkpoint.state_dict["state"].items() if key not in listed}
    numbered, first = [], 0
    for group in groups:
        traits = algorithms.traits(group)
        for key, (name, param) in enumerate(zip(group["param_names"], group["params"], strict=True), first):
            if found := states.get(name) or traits.state_when_built(param):
                state[key] = {part: _stored_like(value, param) for part, value in found.items()}
        numbered.append(group | {"params": list(range(first, first + len(group["params"])))})
        first += len(group["params"])
    return {**checkpoint.state_dict, "state": state, "param_groups": numbered}


def _stored_like(value: Any, param: Tensor) -> Any:
    """A moment is sharded as its parameter is. Fused kernels also need its elements in the same order in memory."""
    if not isinstance(value, Tensor) or not value.ndim or value.shape != param.shape:
        return value
    if is_dtensor(value) != is_dtensor(param):
        value = placed_like(value, param)
    return laid_out_like(value, param) if type(value) is Tensor and not value.is_sparse else value


def load_fitted(
    optimizer: Optimizer, algorithms: Algorithms, state_dict: StateDict, *args: Any, **kwargs: Any
) -> Any:
    # From torch 2.16 on, a load warns of its casts unless the caller chooses. They are corrected below.
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
        result = type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)
    traits: dict[int, Traits] = {}
    for key, (_, param, group) in enumerate(entries(optimizer)):
        is_ours = isinstance(member_for(optimizer, group), BaseOptimizer)  # They see to this themselves.
        if key in state_dict["state"] and param in optimizer.state and not is_ours:
            if id(group) not in traits:
                traits[id(group)] = algorithms.traits(group)
            sample = traits[id(group)].sample_state(param)
            _as_a_step_leaves_it(optimizer.state[param], state_dict["state"][key], sample, param)
    return result


def _as_a_step_leaves_it(loaded: State, saved: State, sample: State, param: Tensor) -> None:
    """Give each tensor the dtype and the device that the class itself chooses, as `sample` shows them.

    torch's own rule is to move and cast all but `step` like the parameter, and it has announced an end to the casts.
    That rounds running scalars such as NAdam's `mu_product`, turns masks into floats and garbles text. A scalar on
    the wrong device has the host wait for it in every step.
    """
    for key, value in saved.items():
        found, like = loaded.get(key), sample.get(key)
        if isinstance(value, str) and isinstance(found, str):
            loaded[key] = value
        if not (isinstance(value, Tensor) and isinstance(found, Tensor) and value.shape == found.shape):
            continue
        dtype, device = found.dtype, found.device
        is_number = value.is_floating_point() or value.is_complex()
        if key != "step" and (not is_number or (value.ndim == 0 and param.ndim > 0)):
            dtype = value.dtype
        elif key != "step" and isinstance(like, Tensor) and like.dtype in (value.dtype, param.dtype):
            dtype = like.dtype
        if isinstance(like, Tensor) and not value.ndim:
            device = like.device
        if (dtype, device) != (found.dtype, found.device):
            loaded[key] = (found if dtype == found.dtype else value).to(device, dtype)
