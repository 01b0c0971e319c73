"""Find wrappers and schedulers. Each knows its model or optimizer, but not the other way round."""

from __future__ import annotations

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(cls: type[T]) -> list[T]:
    """This walks all objects, so it is for a run's first steps. `isinstance` would wake lazy proxies."""
    return [thing for thing in gc.get_objects() if cls in type(thing).__mro__]
