"""Find out what is around an optimizer. Every scan of the heap or the stack goes through this module.

Wrappers, schedulers and engines know their model or optimizer, but not the other way round.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import compress
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optfactory._runtime import engines
from optfactory._runtime.needs import Capability, Obstacle
from optfactory._runtime.ranks import Unshared, is_distributed, is_dtensor, is_flat_shard
from optfactory._torch_private import (
    ddp_ignored,
    ddp_may_be_left_early,
    ddp_parameters,
    fsdp2_ignored,
    has_scaled_a_loss,
    is_fsdp1_flat_parameter,
)

T = TypeVar("T")


def live_instances(cls: type[T]) -> list[T]:
    """This walks all objects, so it is for a run's first steps. `isinstance` would wake lazy proxies."""
    classes, things = [cls], gc.get_objects()
    for each in classes:
        classes += each.__subclasses__()
    return list(compress(things, map(set(map(id, classes)).__contains__, map(id, map(type, things)))))


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def calls_from(module: str) -> list[FrameType]:
    """The frames of that module's functions on the stack, the innermost first."""
    return (
        [frame for frame in callers() if frame.f_globals.get("__name__") == module]
        if module in sys.modules
        else []
    )


def checkpoint_calls() -> list[str]:
    """The functions of `torch.distributed.checkpoint.state_dict` that are running. It does not announce itself."""
    return [frame.f_code.co_name for frame in calls_from("torch.distributed.checkpoint.state_dict")]


def calling_deepspeed_engine() -> Any:
    engines = (frame.f_locals.get("self") for frame in calls_from("deepspeed.runtime.engine"))
    return next((engine for engine in engines if engine is not None), None)


def lacks_of_parameters(params: Sequence[Tensor]) -> engines.Lacks:
    """What these parameters lack, whatever is around them."""
    lacks = dict(engines.FSDP1_SHARDS) if any(map(is_flat_shard, params)) else {}
    # Where there is a GPU, a trainer may still move the model to it.
    if any(param.is_cpu for param in params) and not torch.accelerator.is_available():
        lacks[Capability.GPU] = Obstacle("it is for CUDA graphs, but this machine has no GPU.", "Remove it.")
    return lacks


def lacks_in_step(optimizer: Optimizer) -> engines.Lacks:
    """To be called inside `step()`, since an engine shows only on the stack."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    lacks: engines.Lacks = {}
    are_joined = any(
        len(group["params"]) < len(group.get("param_names", ())) for group in optimizer.param_groups
    )
    if are_joined or any(map(is_fsdp1_flat_parameter, params)):
        lacks |= engines.FSDP1_FLAT_PARAMETERS
    if shards := set(filter(is_flat_shard, params)):
        lacks |= _fsdp1_copies(shards)
    if (engine := calling_deepspeed_engine()) is not None:
        lacks |= engines.deepspeed(engine.optimizer is not optimizer, engine.zero_optimization_stage() > 0)
    return lacks


def lacks_in_backward(params: Sequence[Tensor]) -> engines.Lacks:
    """What would handle these parameters' gradients after the backward pass has made them."""
    if _handlers_of_gradients(params):
        gc.collect()  # It may be one that an earlier run has left behind.
        return _handlers_of_gradients(params)
    return {}


def _handlers_of_gradients(params: Sequence[Tensor]) -> engines.Lacks:
    ours = set(params)
    lacks = (
        dict(engines.GRAD_SCALER) if any(map(has_scaled_a_loss, live_instances(torch.amp.GradScaler))) else {}
    )
    if accelerator := getattr(sys.modules.get("accelerate"), "Accelerator", None):
        for each in live_instances(accelerator):
            groups = (
                group for wrapper in vars(each).get("_optimizers", ()) for group in wrapper.param_groups
            )
            has_ours = any(not ours.isdisjoint(group["params"]) for group in groups)
            if has_ours and (batches := each.gradient_accumulation_steps) > 1:
                lacks |= engines.accumulation(f"Accelerate has gradient_accumulation_steps={batches}")
    if not is_distributed():
        return lacks
    if any(
        not ours.isdisjoint(ddp_parameters(wrapper)) for wrapper in live_instances(DistributedDataParallel)
    ):
        lacks |= engines.DDP
    if any(map(is_flat_shard, params)):
        lacks |= engines.FSDP1
    if engine := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None):
        modules = (vars(each).get("_modules", {}).get("module") for each in live_instances(engine))
        if any(module is not None and not ours.isdisjoint(module.parameters()) for module in modules):
            lacks |= engines.DEEPSPEED
    return lacks


def is_in_reentrant_backward() -> bool:
    """Whether the backward pass that is running was started by a function inside another one."""
    return bool(calls_from("torch.autograd.function"))


def find_unshared(params: Sequence[Tensor], model: nn.Module | None) -> Unshared | None:
    """The plain tensors among `params` that DDP or FSDP2 has been told to ignore."""
    if not is_distributed() or dist.get_world_size() == 1:
        return None
    plain = {param for param in params if not is_dtensor(param)}
    ignored = fsdp2_ignored(model) if plain and model is not None else {}
    meshes = {param: mesh for param, mesh in ignored.items() if param in plain}
    if meshes:
        mesh = next(meshes[param] for param in params if param in meshes)
        return Unshared(frozenset(map(id, meshes)), tuple(mesh.get_all_groups()))
    if plain and _ignored_by_ddp(plain):
        gc.collect()  # A discarded wrapper must be gone on all ranks alike.
        return _ignored_by_ddp(plain)
    return None


def _ignored_by_ddp(params: set[Tensor]) -> Unshared | None:
    for wrapper in live_instances(DistributedDataParallel):
        if (ignored := ddp_ignored(wrapper) & params) and not ddp_may_be_left_early(wrapper):
            return Unshared(frozenset(map(id, ignored)), (wrapper.process_group,))
    return None


def _fsdp1_copies(shards: set[Tensor]) -> engines.Lacks:
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy  # Slow to import.

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return {}
    for wrapper in live_instances(FullyShardedDataParallel):
        if not shards.isdisjoint(wrapper.parameters()) and (
            wrapper.sharding_strategy is ShardingStrategy.NO_SHARD
            or dist.get_world_size(wrapper.process_group) < dist.get_world_size()
        ):
            return engines.fsdp1_with_copies(wrapper.sharding_strategy.name)
    return {}


class DdpFinder:
    """Finds the ranks that hold the same copy of a plain tensor.

    That a process group exists proves nothing: its ranks may be pipeline stages, or unrelated runs. A DDP wrapper
    around the tensor does. It searches once, and again only for a new parameter or after a wrapper has gone.
    """

    def __init__(self) -> None:
        self._wrappers: dict[int, weakref.ref[DistributedDataParallel] | None] = {}

    def ranks_of(self, param: Tensor, optimizer: Optimizer) -> dist.ProcessGroup | None:
        found = self._wrappers.get(id(param))
        if id(param) not in self._wrappers or (found and found() is None):
            self._search(optimizer)
            found = self._wrappers[id(param)]
        wrapper = found() if found else None
        return None if wrapper is None or ddp_may_be_left_early(wrapper) else wrapper.process_group

    def _search(self, optimizer: Optimizer) -> None:
        gc.collect()  # A discarded wrapper must be gone on all ranks alike.
        zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
        self._wrappers |= {id(param): None for group in optimizer.param_groups for param in group["params"]}
        if zero and any(getattr(thing, "optim", None) is optimizer for thing in live_instances(zero)):
            return  # ZeRO has already given each rank parameters of its own.
        for wrapper in live_instances(DistributedDataParallel):
            self._wrappers |= dict.fromkeys(map(id, ddp_parameters(wrapper)), weakref.ref(wrapper))
