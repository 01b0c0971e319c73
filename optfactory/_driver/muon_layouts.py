"""Tell Muon's groups how the model's layers hold their matrices."""

from __future__ import annotations

import json
from collections.abc import Sequence

from optfactory._model.layouts import infer_layouts, split_repeats
from optfactory._plan.decisions import Decisions
from optfactory._runtime.discovery import lacks_of_parameters
from optfactory._runtime.needs import NEEDS, refuse_unmet
from optfactory.optim._muon import PARAM_LAYOUTS
from optfactory.optim._options import Group


def add_layouts(decisions: Decisions, groups: Sequence[Group]) -> None:
    """`groups` are those of `decisions` that this rank holds, before an optimizer has them."""
    by_name = {decided.name: decided for decided in decisions.groups}
    pairs = [(by_name[g["name"]], g) for g in groups if by_name[g["name"]].settings.algorithm.takes_matrices]
    if not pairs:
        return
    layouts, ndims = infer_layouts(decisions.inventory), decisions.inventory.ndims()
    for decided, group in pairs:
        told: dict[str, object] = {}
        index_of = {decisions.inventory.params[at].name: at for at in decided.members}
        for name, param in zip(group["param_names"], group["params"], strict=True):
            at = index_of[name]
            if name not in decisions.timeline.never_trained:
                feature = decided.place.say(name)
                refuse_unmet({feature: NEEDS["an algorithm for matrices"]}, lacks_of_parameters([param]))
            layout, split = decided.options.get("layout") or layouts[at], decided.options.get("split")
            if (repeats := split_repeats(decisions.inventory.params[at], layout, split)) > 1:
                told[name] = layouts[at], repeats
            elif layouts[at] != "out_in" or ndims[at] == 3:
                told[name] = layouts[at]
        group[PARAM_LAYOUTS] = json.dumps(told)
