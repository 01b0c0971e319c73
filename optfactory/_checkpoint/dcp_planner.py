"""Read a sharded checkpoint that another library's optimizer wrote, through `torch.distributed.checkpoint`."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan

from optfactory._checkpoint.record import HAS_STATE


class ForeignLoadPlanner(DefaultLoadPlanner):
    """Fits our optimizer's template to such a checkpoint. The default planner raises where the two differ."""

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        saved = self.metadata.state_dict_metadata
        in_groups = self._under("param_groups")
        if not any(self.mappings[key][-1] == HAS_STATE for key in in_groups if key in saved):
            # The optimizer's own load then fills in what only we have, and refuses a lack of anything else.
            for key in in_groups:
                if key not in saved and self.mappings[key][-1] != "params":
                    del self.state_dict[key], self._holder(key)[self.mappings[key][-1]]
            # Others count their steps in a tensor.
            for key in self._under("state"):
                found = saved.get(key)
                if isinstance(self.state_dict[key], int) and isinstance(found, TensorStorageMetadata):
                    count = torch.zeros(found.size, dtype=found.properties.dtype)
                    self.state_dict[key] = self._holder(key)[self.mappings[key][-1]] = count
        return super().create_local_plan()

    def _under(self, section: str) -> list[str]:
        """The flat keys of the values in one half of an optimizer's state dict."""
        return [key for key, path in self.mappings.items() if len(path) > 3 and path[-3] == section]

    def _holder(self, key: str) -> Any:
        holder: Any = self.original_state_dict
        for parent in self.mappings[key][:-1]:
            holder = holder[parent]
        return holder
