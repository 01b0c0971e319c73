"""Refuse to step under a DDP wrapper that will not keep the ranks alike.

DDP settles which parameters it averages when it is made, and never looks at their flags again.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optfactory._audits.audit import Audit, Finding, View
from optfactory._problems import some
from optfactory._runtime.discovery import live_instances
from optfactory._runtime.ranks import is_distributed
from optfactory._torch_private import ddp_averaged, ddp_parameters
from optfactory.optim._groups import entries

_WRAP_STAGED = """Wrap the model like this:
    with optfactory.all_stages_trainable(optimizer):
        model = DistributedDataParallel(model, find_unused_parameters=True)"""
_WRAP_LATER = (
    "Build the optimizer first, and wrap the model afterwards (with stages, inside all_stages_trainable)."
)

_averaged: WeakKeyDictionary[DistributedDataParallel, set[Tensor]] = WeakKeyDictionary()


class DdpAudit(Audit):
    interval = 100
    _most_trainable = -1

    def look(self, view: View) -> Iterator[Finding]:
        trainable = sum(param.requires_grad for _, param, _ in entries(view.optimizer))
        if view.age == 0:
            has_new_flags = bool(view.setup.timeline.stages) or view.setup.changed_flags
        else:
            has_new_flags = trainable > self._most_trainable
        if has_new_flags and is_distributed() and _any_fault(view):
            gc.collect()  # The wrapper at fault may be one that an earlier fit has left behind.
            if fault := _any_fault(view):
                advice = _WRAP_STAGED if view.setup.timeline.sometimes_frozen else _WRAP_LATER
                raise RuntimeError(
                    f"{fault} {advice}\nIn a trainer, use its adapter from optfactory.integrations."
                )
        self._most_trainable = max(trainable, self._most_trainable)
        return iter(())


def _any_fault(view: View) -> str:
    return next(
        filter(None, (_fault(wrapper, view) for wrapper in live_instances(DistributedDataParallel))), ""
    )


def _fault(wrapper: DistributedDataParallel, view: View) -> str:
    inside = set(ddp_parameters(wrapper))
    if not (ours := {name: param for name, param, _ in entries(view.optimizer) if param in inside}):
        return ""
    averaged = _averaged_by(wrapper)
    trained = {name: p for name, p in ours.items() if view.setup.trains(name, p)}
    if missed := [name for name, p in trained.items() if p not in averaged]:
        return (
            f"DistributedDataParallel wrapped the model while {some(missed)} were frozen. "
            "It will never average their gradients, so the ranks would drift apart once they train."
        )
    frozen = view.setup.timeline.frozen_from(view.progress, view.setup.length)
    idle = [name for name, p in ours.items() if p in averaged and (name in frozen or not p.requires_grad)]
    if idle and (not wrapper.find_unused_parameters or wrapper.static_graph):
        return (
            f"DistributedDataParallel would wait for gradients of {some(idle)} while they are frozen. "
            "It needs find_unused_parameters=True, and no static_graph."
        )
    return ""


def _averaged_by(wrapper: DistributedDataParallel) -> set[Tensor]:
    """Asked once a wrapper, since asking takes as much memory as the gradients for a moment."""
    if wrapper not in _averaged:
        _averaged[wrapper] = ddp_averaged(wrapper)
    return _averaged[wrapper]
