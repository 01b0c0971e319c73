"""What the ranks of a pipeline hold between them, so that a norm counts each parameter of the whole once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from optfactory._problems import some, warn
from optfactory._runtime.ranks import is_distributed


@dataclass
class Pipeline:
    """The whole model, as the optimizer of one part knows it."""

    groups: Sequence[str]
    names: Mapping[str, str]
    """One name for each parameter that trains, by any of its names."""
    _copies: Mapping[str, int] | None = None

    def copies(self, own_names: Iterable[str]) -> Mapping[str, int]:
        """How often each parameter is held: by data-parallel ranks, and by parts that share a tied weight.

        The first call is a collective.
        """
        if self._copies is None:
            own = {name: self.names.get(name, name) for name in own_names}
            of_ranks = [list(own.values())] * (dist.get_world_size() if is_distributed() else 1)
            if is_distributed():
                dist.all_gather_object(of_ranks, of_ranks[0])
            counts = Counter(name for names in of_ranks for name in names)
            lacking = [name for name in dict.fromkeys(self.names.values()) if name not in counts]
            if lacking and is_distributed():
                warn(
                    f"The norms for clipping and step_stats leave out {some(lacking)}, which no rank has in this "
                    "optimizer. On each rank, give all its parts to one build_optimizer, as a list."
                )
            self._copies = {name: counts[whole] for name, whole in own.items()}
        return self._copies
