"""What torch.compile, DDP, FSDP and activation checkpointing hide: a model's own names, classes and shapes."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from optfactory._model.forward import per_class

_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)

WRAPPED_NAMES = _SEGMENTS | {"module"}
"""The names under which a wrapper may keep the module that it wraps."""


def clean_name(name: str) -> str:
    """`name` without the segments that only wrappers add. DDP's `module` stays: a user's own looks the same."""
    return ".".join(segment for segment in name.split(".") if segment not in _SEGMENTS)


def shared_prefixes(names: Collection[str]) -> list[str]:
    """The leading segments that all the names have, any of which may be a wrapper's."""
    segments = min(names, default="").split(".")
    prefixes = (".".join(segments[:length]) + "." for length in range(1, len(segments)))
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]


def wraps(module: nn.Module, child: str) -> bool:
    """Whether `module` is only a wrapper around its child of that name."""
    return child in _SEGMENTS or (child == "module" and isinstance(module, _PARALLEL))


@per_class
def class_names(cls: type) -> frozenset[str]:
    """The names of a module's class and its bases, without those that `fully_shard` slips in."""
    return frozenset(
        base.__name__
        for base in cls.__mro__
        if base is not object and not base.__module__.startswith("torch.distributed.")
    )
