"""What the ranks of a pipeline hold between them, so that a norm counts each parameter of the whole once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import torch.distributed as dist
from torch.optim import Optimizer

from optfactory._problems import some, warn
from optfactory.optim._groups import entries
from optfactory.optim._shards import is_distributed


def count_copies(optimizer: Optimizer, whole_names: Mapping[str, str]) -> dict[str, int]:
    """How often each of its parameters is held: by data-parallel ranks, and by parts that share a tied weight.

    `whole_names` has one name for each parameter of the whole that trains, by any of its names. This is a collective.
    """
    own = {entry.name: whole_names.get(entry.name, entry.name) for entry in entries(optimizer)}
    of_ranks = [list(own.values())] * (dist.get_world_size() if is_distributed() else 1)
    if is_distributed():
        dist.all_gather_object(of_ranks, of_ranks[0])
    copies = Counter(name for names in of_ranks for name in names)
    lacking = [name for name in dict.fromkeys(whole_names.values()) if name not in copies]
    if lacking and is_distributed():
        warn(
            f"The norms for clipping and step_stats leave out {some(lacking)}, which no rank has in this optimizer. "
            "On each rank, give all its parts to one build_optimizer, as a list."
        )
    return {name: copies[whole] for name, whole in own.items()}
