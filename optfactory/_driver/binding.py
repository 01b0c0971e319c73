"""Give one optimizer methods of its own, without changing its class or keeping it alive."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from optfactory._torch_private import SCHEDULER_MARK


def bind(
    optimizer: Optimizer, methods: Mapping[str, Callable[..., Any]], on_scheduler: Callable[[Optimizer], None]
) -> None:
    """Set each function as a method. `on_scheduler` is called when the first `LRScheduler` is being made."""
    owner = _Owner(optimizer)
    vars(optimizer).update(
        {name: _Method(function, owner, on_scheduler) for name, function in methods.items()}
    )


class _Owner:
    """A reference to an optimizer that makes no cycle with it.

    A bound method in an optimizer's own attributes would be a cycle, and the state of a deleted optimizer
    would stay in memory until the garbage collector ran. A weak reference alone would be dead in
    `build_optimizer(...).step()`. So this keeps the attributes, takes the methods out of them when the
    optimizer goes, and gives them a new object if a method is still called.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        attributes = vars(optimizer)

        def unbind(_: object, method: type = _Method) -> None:
            for name in [name for name, value in attributes.items() if type(value) is method]:
                del attributes[name]

        self._class, self._attributes, self._reference = (
            type(optimizer),
            attributes,
            weakref.ref(optimizer, unbind),
        )

    def get(self) -> Optimizer:
        if (optimizer := self._reference()) is None:
            optimizer = object.__new__(self._class)
            optimizer.__dict__ = self._attributes
        return optimizer


class _Method:
    """It has what schedulers, `GradScaler` and Accelerate look for in a bound method."""

    def __init__(
        self, function: Callable[..., Any], owner: _Owner, on_scheduler: Callable[[Optimizer], None]
    ) -> None:
        self.__func__, self._owner, self._on_scheduler = function, owner, on_scheduler
        self.__name__, self.__qualname__, self.__doc__ = (
            function.__name__,
            function.__qualname__,
            function.__doc__,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self._owner.get(), *args, **kwargs)

    @property
    def __self__(self) -> Optimizer:
        return self._owner.get()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self))

    def __getattr__(self, name: str) -> Any:
        """A scheduler announces itself only by asking for its mark, so that is how it is noticed."""
        if name == SCHEDULER_MARK:
            self._on_scheduler(self._owner.get())
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Like any bound method, it is copied as an attribute of its object."""
        return getattr, (self._owner.get(), self.__name__)
