"""The calls of torch's private functions. A new torch release is checked here, by `tests/test_torch_private.py`."""

from __future__ import annotations

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

F = TypeVar("F", bound=Callable[..., Any])
Hooks = list[Callable[..., Any]]

# Modules.

NormWithStatistics = nn.modules.batchnorm._NormBase
Convolution = nn.modules.conv._ConvNd


def members(module: nn.Module) -> tuple[dict[str, nn.Parameter | None], dict[str, nn.Module | None]]:
    """A module's own parameters and children. The public iterators are slow, and skip repeated members."""
    return module._parameters, module._modules


# Tensors.


def has_lazy_zeros(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def has_lazy_values(tensor: Tensor) -> bool:
    """Autograd may hand over zeros that have no memory, or a negation that is only a flag."""
    return tensor._is_zerotensor() or tensor.is_neg()


# On a GPU, each of these takes many tensors in one launch, if they have one dtype and no gaps in memory.


def each_norm(
    tensors: Sequence[Tensor], dtype: torch.dtype | None = None, order: float = 2
) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order, dtype=dtype)


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def subtract_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    torch._foreach_sub_(tensors, others)


class AllocationWatch(TorchDispatchMode):
    """In this block, `peak` follows the most bytes that were in use by the tensors that operators made in it."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._made.update(_storages(result) - _storages((args, kwargs)))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided}


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the classes, dtypes, devices, sizes and strides of these."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def native_library() -> ctypes.CDLL:
    """torch's compiled module. On Linux it leads to the symbols of the OpenMP runtime that torch uses."""
    return ctypes.CDLL(torch._C.__file__)


# Autograd.


def backward_id() -> int:
    """A number for the backward pass that is running. One inside another has its own."""
    return torch._C._current_graph_task_id()


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_scaled_a_loss(scaler: torch.amp.GradScaler) -> bool:
    return scaler.is_enabled() and scaler._scale is not None


# torch.compile. The public decorator imports the compiler at once, which takes seconds.


def never_compiled(function: F) -> F:
    """`function`, and all that it calls, runs as it is under `torch.compile`."""
    return _disable_dynamo(function)  # type: ignore[return-value, unused-ignore]


def not_compiled_itself(function: F) -> F:
    """`function` runs as it is under `torch.compile`, and what it calls is compiled."""
    return _disable_dynamo(function, recursive=False)  # type: ignore[return-value, unused-ignore]


# Optimizers.

SCHEDULER_MARK = "_wrapped_by_lr_sched"
"""A new scheduler looks for this on `optimizer.step`, after reading `initial_lr` and before setting `lr`."""


def step_without_hooks(cls: type[Optimizer]) -> Callable[..., Any]:
    """The class's `step`, without the wrapper in which torch runs hooks and the profiler."""
    step: Any = cls.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def with_step_hooks(step: F) -> F:
    return Optimizer.profile_hook_step(step)  # type: ignore[return-value]


def add_hook_tables(optimizer: Optimizer) -> None:
    """Give an optimizer the tables that `Optimizer.__init__` makes, if that has not run."""
    for event in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            vars(optimizer).setdefault(f"_optimizer_{event}_{when}_hooks", OrderedDict())


@contextmanager
def hooks_set_aside(
    optimizer: Optimizer, event: Literal["step", "state_dict", "load_state_dict"]
) -> Iterator[tuple[Hooks, Hooks]]:
    """The event's pre-hooks and post-hooks, for the caller to run. Inside the block torch sees none."""
    attributes = vars(optimizer)
    tables = {
        key: attributes[key] for key in (f"_optimizer_{event}_{when}_hooks" for when in ("pre", "post"))
    }
    attributes.update({key: OrderedDict() for key in tables})
    try:
        before, after = (list(table.values()) for table in tables.values())
        yield before, after
    finally:
        attributes.update(tables)


# Process groups.


class _SkipCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back here with its local operations and its collectives.
        if func.namespace == "_c10d_functional":
            result = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs or {})
            device = (args[0] if isinstance(args[0], Tensor) else args[0][0]).device
            return tree_map_only(Tensor, lambda tensor: torch.ones_like(tensor, device=device), result)
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        # These work in place, and return their first argument, a handle to wait on, or both.
        done: Any = torch.futures.Future()
        done.set_result(args[0])
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined, unused-ignore]
        return (None, work, (args[0], work))[len(func._schema.returns)]


@contextmanager
def collectives_skipped() -> Iterator[None]:
    """Inside this block, a collective returns at once and reaches no other rank, and a new group is the default one."""
    c10d: Any = dist.distributed_c10d
    new_group, c10d._new_group_with_tag = c10d._new_group_with_tag, lambda *args, **kwargs: dist.group.WORLD
    try:
        with _SkipCollectives():
            yield
    finally:
        c10d._new_group_with_tag = new_group


def has_gradient_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def collective_device(ranks: dist.ProcessGroup | None) -> str:
    """A device that the process group's back end serves."""
    return dist.distributed_c10d._get_object_coll_device(ranks)


# DDP and FSDP.


def ddp_parameters(wrapper: DistributedDataParallel) -> Sequence[Tensor]:
    """The parameters that the wrapper found, or none if its constructor failed."""
    return wrapper._module_parameters if hasattr(wrapper, "reducer") else ()


def ddp_ignored(wrapper: DistributedDataParallel) -> set[Tensor]:
    """The parameters that it was told to leave to each rank. It also lists those that it only averages later."""
    if not hasattr(wrapper, "reducer") or not wrapper.parameters_to_ignore:
        return set()
    return set(wrapper.module.parameters()) - {*wrapper._module_parameters, *wrapper._delay_all_reduce_params}


def ddp_may_be_left_early(wrapper: DistributedDataParallel) -> bool:
    """Whether it is under `Join`, where a rank that has run out of data takes no more steps."""
    return bool(wrapper._join_config.enable)


def ddp_averaged(wrapper: DistributedDataParallel) -> set[Tensor]:
    """The parameters whose gradients it averages. For a moment this takes as much memory as they do."""
    return {
        param for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for param in bucket.parameters()
    }


def ddp_detach(wrapper: DistributedDataParallel) -> None:
    """Stop a wrapper that is being replaced from averaging gradients."""
    wrapper._remove_autograd_hooks()


def is_fsdp1_shard(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_fsdp1_flat_parameter(param: Tensor) -> bool:
    """Whether it stands for many parameters, as it does without `use_orig_params`."""
    return getattr(param, "_is_flat_param", False)


def fsdp1_shapes(wrapper: nn.Module) -> dict[int, tuple[int, ...]]:
    """The whole shapes, by `id`, of the parameters that an FSDP1 wrapper has turned into flat shards."""
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is None or flat._params is None:
        return {}
    return {id(param): tuple(shape) for param, shape in zip(flat._params, flat._shapes, strict=True)}


def fsdp2_shards(model: nn.Module) -> dict[Tensor, Tensor]:
    """For each parameter that FSDP2 has gathered, the shard that the model shows at other times."""
    params = (
        param
        for module in _fsdp2_modules(model)
        for unit in _fsdp2_units(module)
        for param in unit.fsdp_params
    )
    return {p._unsharded_param: p.sharded_param for p in params if hasattr(p, "_unsharded_param")}


def fsdp2_ignored(model: nn.Module) -> dict[Tensor, Any]:
    """For each parameter inside an FSDP2 module that none of them manages, the device mesh of the innermost."""
    meshes: dict[Tensor, Any] = {}
    managed: set[Any] = set()
    for module in _fsdp2_modules(model):
        for unit in _fsdp2_units(module):
            managed.update(
                getattr(p, key, None)
                for p in unit.fsdp_params
                for key in ("sharded_param", "_unsharded_param")
            )
    for module in _fsdp2_modules(model):
        units = [unit for inner in _fsdp2_modules(module) for unit in _fsdp2_units(inner)]
        if units:
            meshes |= dict.fromkeys(set(module.parameters()) - managed, units[0].mesh_info.mesh)
    return meshes


def refresh_fsdp2(model: nn.Module) -> None:
    """Tell FSDP2 that `requires_grad` flags have changed."""
    for module in _fsdp2_modules(model):
        # Flags reach the gathered copies at the next gather, and the root may still be gathered.
        module.reshard()
        # A unit notes its gradients' dtype at its first forward, and notes none if it is all frozen.
        for unit in _fsdp2_units(module):
            unit._init_mp_dtypes()


def _fsdp2_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def _fsdp2_units(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    units = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [unit for unit in units if unit]


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. The public calls need `coalesce()` first, which waits for a GPU."""
    return tensor._indices(), tensor._values()
