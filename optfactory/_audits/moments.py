"""Notice moments that a NaN or an infinite gradient has spoilt."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optfactory._audits.audit import FIRST_STEPS, Audit, Finding, View
from optfactory._problems import printable, some
from optfactory._torch_private import each_norm
from optfactory.optim._batch import PLAIN
from optfactory.optim._groups import entries
from optfactory.optim._memory import is_freed
from optfactory.optim._moments import CODES, coded_keys, has_non_finite_mark
from optfactory.optim._options import State
from optfactory.optim._shards import local_values
from optfactory.optim._slices import slice_size


class MomentAudit(Audit):
    interval = 100

    def is_due(self, age: int) -> bool:
        return age >= FIRST_STEPS - 1 and super().is_due(age)

    def look(self, view: View) -> Iterator[Finding]:
        """One quick pass over all the moments waits once for each device. Only a find is then traced to its names."""
        found = [
            (name, param, key, moment)
            for name, param, _ in entries(view.optimizer)
            for key, moment in _moments(view.optimizer.state.get(param, {}), param)
        ]
        spoilt: dict[str, str] = {}
        if _may_be_spoilt([moment for *_, moment in found]):
            for name, param, key, moment in found:
                is_finite = (
                    moment.isfinite().all() if moment.is_floating_point() else ~has_non_finite_mark(moment)
                )
                if not is_finite and local_values(param).isfinite().all():
                    spoilt.setdefault(name, printable(str(key)))
        if spoilt:
            yield Finding(
                "moments",
                f"The optimizer's {next(iter(spoilt.values()))} is not finite for {some(spoilt)}, though the weights "
                "still are. One batch with a NaN or an infinite gradient does that, and those weights then never "
                "learn again. Resume from an earlier checkpoint or call optimizer.state.clear(), and skip steps "
                "whose gradients are not finite.",
            )


def _moments(state: State, param: Tensor) -> Iterator[tuple[str, Tensor]]:
    """This rank's part of each moment, or of its codes."""
    moments = {key: value for key, value in state.items() if _is_moment(value, param)}
    moments |= {key: state[key + CODES] for key in coded_keys(state)}
    for key, moment in moments.items():
        local = local_values(moment.detach())
        if local.numel() and not local.is_meta and not is_freed(local) and not is_freed(param):
            yield key, local


def _may_be_spoilt(moments: Sequence[Tensor]) -> bool:
    alike = defaultdict(list)
    flags: dict[torch.device, list[Tensor]] = defaultdict(list)
    for moment in moments:
        alike[moment.device, moment.dtype].append(moment)
    for (device, dtype), members in alike.items():
        if not dtype.is_floating_point:
            flags[device] += map(has_non_finite_mark, members if device.type == "cpu" else _joined(members))
        else:  # On a CPU, a sum is the cheapest pass that shows a NaN or an infinity.
            peaks = map(Tensor.sum, members) if device.type == "cpu" else each_norm(members, order=math.inf)
            flags[device].append(~torch.stack([*peaks]).isfinite().all())
    return any(torch.stack(own).any() for own in flags.values())


def _joined(codes: Sequence[Tensor]) -> Iterator[Tensor]:
    """The large ones as they are, and the others joined. No foreach operator finds a minimum."""
    room, elements = 8 * slice_size(codes[0].device), 0
    waiting: list[Tensor] = []
    for tensor in codes:
        if tensor.numel() > room // 2:
            yield tensor
            continue
        if elements + tensor.numel() > room:
            yield torch.cat(waiting)
            waiting, elements = [], 0
        waiting.append(tensor.reshape(-1))
        elements += tensor.numel()
    if waiting:
        yield torch.cat(waiting)


def _is_moment(value: object, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != param.shape or value.is_meta:
        return False
    is_plain = type(local_values(value)) in PLAIN and value.layout is torch.strided
    return is_plain and value.is_floating_point() and value.itemsize > 1
