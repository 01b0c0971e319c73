"""Refuse to step under a DDP wrapper that will not keep the ranks alike.

DDP settles which parameters it averages when it is made, and never looks at their flags again.
"""

from __future__ import annotations

import gc
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optfactory._heap import live_instances
from optfactory._problems import some
from optfactory._step.run import Run
from optfactory._torch_private import ddp_averaged, ddp_parameters
from optfactory.optim._groups import entries
from optfactory.optim._shards import is_distributed

_WRAP_STAGED = """Wrap the model like this:
    with optfactory.all_stages_trainable(optimizer):
        model = DistributedDataParallel(model, find_unused_parameters=True)"""
_WRAP_LATER = (
    "Build the optimizer first, and wrap the model afterwards (with stages, inside all_stages_trainable)."
)

_averaged: WeakKeyDictionary[DistributedDataParallel, set[Tensor]] = WeakKeyDictionary()


def check_ddp(optimizer: Optimizer, run: Run) -> None:
    if not is_distributed() or not _any_fault(optimizer, run):
        return
    gc.collect()  # The wrapper at fault may be one that an earlier fit has left behind.
    if fault := _any_fault(optimizer, run):
        advice = _WRAP_STAGED if run.sometimes_frozen else _WRAP_LATER
        raise RuntimeError(f"{fault} {advice}\nIn a trainer, use its adapter from optfactory.integrations.")


def _any_fault(optimizer: Optimizer, run: Run) -> str:
    wrappers = live_instances(DistributedDataParallel)
    return next(filter(None, (_fault(wrapper, optimizer, run) for wrapper in wrappers)), "")


def _fault(wrapper: DistributedDataParallel, optimizer: Optimizer, run: Run) -> str:
    inside = set(ddp_parameters(wrapper))
    if not (ours := {name: param for name, param, _ in entries(optimizer) if param in inside}):
        return ""
    averaged = _averaged_by(wrapper)
    if missed := [name for name, p in ours.items() if run.is_trained(name, p) and p not in averaged]:
        return (
            f"DistributedDataParallel wrapped the model while {some(missed)} were frozen. "
            "It will never average their gradients, so the ranks would drift apart once they train."
        )
    resting = run.resting_from_here()
    idle = [name for name, p in ours.items() if p in averaged and (name in resting or not p.requires_grad)]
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
