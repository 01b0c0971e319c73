"""Read a sharded checkpoint that another library's optimizer wrote, through `torch.distributed.checkpoint`."""

from __future__ import annotations

from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan

from optfactory._checkpoint.format import OUR_KEYS


class ForeignLoadPlanner(DefaultLoadPlanner):
    """Does not ask a checkpoint for the keys that only we add to a group, if it has none of them.

    The default planner raises on any key that the template has and the checkpoint lacks.
    """

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        ours = [
            key
            for key, path in self.mappings.items()
            if len(path) > 2 and path[-3] == "param_groups" and path[-1] in OUR_KEYS and path[-1] != "params"
        ]
        saved = self.metadata.state_dict_metadata
        # llm-foundry carries a rule's `name` along.
        if not any(key in saved for key in ours if self.mappings[key][-1] != "name"):
            for key in ours:
                if key not in saved:
                    del self.state_dict[key]
                    *parents, last = self.mappings[key]
                    group = self.original_state_dict
                    for parent in parents:
                        group = group[parent]  # type: ignore[index]
                    del group[last]  # type: ignore[arg-type]
        return super().create_local_plan()
