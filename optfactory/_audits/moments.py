"""Notice moments that a NaN or an infinite gradient has spoilt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from optfactory._audits.audit import FIRST_STEPS, Audit, Finding, View
from optfactory._problems import printable, some
from optfactory.optim._batch import PLAIN
from optfactory.optim._groups import entries
from optfactory.optim._memory import is_freed
from optfactory.optim._moments import CODES, coded_keys, finite_unless_marked
from optfactory.optim._shards import local_values


class MomentAudit(Audit):
    interval = 100

    def is_due(self, age: int) -> bool:
        return age >= FIRST_STEPS - 1 and super().is_due(age)

    def look(self, view: View) -> Iterator[Finding]:
        """A sum is the cheapest pass that shows a NaN or an infinity, and each device is waited for once."""
        by_device = defaultdict(list)
        for name, param, _ in entries(view.optimizer):
            state = view.optimizer.state.get(param, {})
            moments = {key: local_values(value) for key, value in state.items() if _is_moment(value, param)}
            for key in coded_keys(state):
                if not is_freed(state[key + CODES]):
                    moments[key] = finite_unless_marked(local_values(state[key + CODES]))
            for key, moment in moments.items():
                if not is_freed(moment) and not is_freed(param):
                    by_device[moment.device].append((name, param.detach(), key, moment.detach()))
        spoilt: dict[str, str] = {}
        for found in by_device.values():
            are_finite = torch.stack([moment.sum().isfinite() for *_, moment in found]).tolist()
            for (name, param, key, moment), is_finite in zip(found, are_finite, strict=True):
                if not is_finite and not moment.isfinite().all() and local_values(param).isfinite().all():
                    spoilt.setdefault(name, printable(str(key)))
        if spoilt:
            yield Finding(
                "moments",
                f"The optimizer's {next(iter(spoilt.values()))} is not finite for {some(spoilt)}, though the weights "
                "still are. One batch with a NaN or an infinite gradient does that, and those weights then never "
                "learn again. Resume from an earlier checkpoint or call optimizer.state.clear(), and skip steps "
                "whose gradients are not finite.",
            )


def _is_moment(value: object, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != param.shape or value.is_meta:
        return False
    is_plain = type(local_values(value)) in PLAIN and value.layout is torch.strided
    return is_plain and value.is_floating_point() and value.itemsize > 1
