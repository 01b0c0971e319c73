"""Optimizer names: our own, torch's, registered ones, entry points and import paths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from optfactory import optim
from optfactory._algorithms.transformers_names import NEAREST_BLOCKS, SHORT_NAMES
from optfactory._problems import Place, did_you_mean, nearest, quoted
from optfactory._spec.importing import PATH, import_path
from optfactory.optim._lion import DecoupledLionW_8bit

OptimizerClass = TypeVar("OptimizerClass", bound=type[Optimizer])

ENTRY_POINT_GROUP = "optfactory.optimizers"
FIRST_IN_TORCH = {"muon": "2.9"}


def _is_optimizer(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, Optimizer) and thing is not Optimizer


_classes: dict[str, type[Optimizer]] = {
    "decoupled_lionw": optim.DecoupledLionW,
    "decoupled_lionw_8b": DecoupledLionW_8bit,
    "decoupled_adamw": optim.DecoupledAdamW,
    "decoupled_sgdw": optim.DecoupledSGDW,
    "decoupled_muon": optim.DecoupledMuon,
    "adalr_lion": optim.DecoupledAdaLRLion,
    "clip_lion": optim.DecoupledClipLion,
    "no_op": optim.NoOp,
    "lion": optim.Lion,
    **{name.lower(): thing for name, thing in vars(torch.optim).items() if _is_optimizer(thing)},
}


def register_optimizer(name: str) -> Callable[[OptimizerClass], OptimizerClass]:
    """Give an `Optimizer` subclass a name that configs can use.

    Args:
        name: One word, which may have hyphens. Letter case does not matter.

    Returns:
        A class decorator, which returns the class unchanged.

    Raises:
        ValueError: The name is not one word, or another class has it.
        TypeError: The decorated class is not a subclass of `torch.optim.Optimizer`.

    Example:
        >>> import torch
        >>> from optfactory import build_optimizer, register_optimizer
        >>> @register_optimizer("my_sgd")
        ... class MySGD(torch.optim.SGD):
        ...     pass
        >>> type(build_optimizer(torch.nn.Linear(4, 2), {"name": "my_sgd"})).__name__
        'MySGD'
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(
            f"An optimizer's name is one word, as in @register_optimizer('my_opt'), not {name!r}."
        )

    def register(cls: OptimizerClass) -> OptimizerClass:
        if not _is_optimizer(cls):
            raise TypeError(f"{cls!r} is not a subclass of torch.optim.Optimizer.")
        # Running a notebook's cell again makes a new class with the same path.
        if _path_of(_classes.get(name.lower(), cls)) != _path_of(cls):
            raise ValueError(f"The name {name!r} is taken by {_path_of(_classes[name.lower()])}.")
        _classes[name.lower()] = cls
        return cls

    return register


@contextmanager
def borrowed_names(classes: Mapping[str, Any]) -> Iterator[None]:
    """Inside the block, the names of another library's registry hold, also against ours."""
    before = dict(_classes)
    _classes.update({name.lower(): cls for name, cls in classes.items() if _is_optimizer(cls)})
    try:
        yield
    finally:
        for name in map(str.lower, classes):
            if name in before:
                _classes[name] = before[name]
            else:
                _classes.pop(name, None)


def list_optimizers() -> list[str]:
    """List the classes that a config can choose by `name`. Any other works by its import path.

    Returns:
        The sorted names of our classes, torch's and the registered ones. Short names such as `adamw_8bit`
        are not among them.

    Example:
        >>> from optfactory import list_optimizers
        >>> [name for name in list_optimizers() if name.endswith("adamw")]
        ['adamw', 'decoupled_adamw']
    """
    return sorted({*_classes, *_entry_points()})


def is_taken(name: str) -> bool:
    """Whether a class has this name, in lower case."""
    return name in _classes or name in _entry_points()


def find_class(name: str, place: Place) -> tuple[str, type[Optimizer]]:
    """The class for a name, and the name under which plans and checkpoints know that class."""
    key = name.strip().lower()
    if key in _classes:
        return key, _classes[key]
    if key in _entry_points():
        return key, _load(_entry_points()[key].value, place)
    if key in FIRST_IN_TORCH:
        raise place.error(
            f"{key} needs torch {FIRST_IN_TORCH[key]} or later, and this is torch {torch.__version__}."
        )
    if key in NEAREST_BLOCKS:
        raise place.error(
            f"{key} is a name from transformers' optim, and no class here.", f"Write {NEAREST_BLOCKS[key]}."
        )
    if not re.fullmatch(PATH, key):
        hint = (
            did_you_mean(nearest(key, [*list_optimizers(), *SHORT_NAMES]))
            or f"There are: {', '.join(list_optimizers())}."
        )
        raise place.error(f"{quoted(name)} is not a known optimizer.", hint)
    cls = _load(name.strip(), place)
    return next((known for known, other in _classes.items() if other is cls), _path_of(cls)), cls


def _load(path: str, place: Place) -> type[Optimizer]:
    thing = import_path(path, place)
    if not _is_optimizer(thing):
        raise place.error(f"{quoted(path)} is not a subclass of torch.optim.Optimizer.")
    return thing  # type: ignore[no-any-return]


@cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
