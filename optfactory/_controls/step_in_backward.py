"""`step_in_backward`: update parameters as the backward pass completes their gradients, and free those."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from optfactory._controls.control import Control, Step, Update
from optfactory._runtime.discovery import is_in_reentrant_backward
from optfactory._runtime.needs import Capability, Obstacle
from optfactory._runtime.ranks import is_dtensor
from optfactory._torch_private import backward_id, call_after_backward, never_compiled
from optfactory.optim._parts import elements_to_gather, waits_for_the_end

_hooks = WeakIdKeyDictionary()
"""Each parameter's hook. There is one at most, so that no two optimizers compete for a gradient."""
_lock = threading.RLock()
"""Autograd calls hooks from one thread for each device, and an update swaps the optimizer's groups."""


@dataclass
class _Queue:
    """Parameters whose gradients wait for an update, by `id`."""

    params: dict[int, Tensor] = field(default_factory=dict)
    elements: int = 0


def remove_hooks(params: Sequence[Tensor]) -> None:
    """A new optimizer takes these parameters over, though an earlier one may not have been collected yet."""
    for param in params:
        if handle := _hooks.pop(param, None):
            handle.remove()


class StepInBackward(Control):
    needs = frozenset({Capability.FINAL_GRADIENTS})
    needs_all_gradients = False
    takes_away = {  # noqa: RUF012
        Capability.ALL_GRADIENTS: Obstacle(
            "it needs all the gradients at once, and step_in_backward frees each as soon as it is used.",
            "Remove it, or step_in_backward.",
        )
    }

    def __init__(self, value: bool) -> None:
        super().__init__(value)
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)
        self._start_step()

    def attach(self, optimizer: Optimizer, model: nn.Module | None, update: Update) -> None:
        _remove(self._handles)
        params = [p for group in optimizer.param_groups for p in group["params"] if not is_lazy(p)]
        remove_hooks(params)
        named = [] if model is None else model.named_parameters(remove_duplicate=False)
        uses = Counter(id(param) for _, param in named)
        trainable = [param for param in params if param.requires_grad]
        self._optimizer, self._update = weakref.ref(optimizer), update
        self._deferred = {
            id(p) for p in trainable if waits_for_the_end(p.shape, uses[id(p)] > 1, is_dtensor(p))
        }
        everything = params if model is None else model.parameters()
        self._enough = elements_to_gather(sum(p.numel() for p in everything if not is_lazy(p)))
        self._expected = len(trainable) - len(self._deferred)
        # The garbage collector does not see hooks, so a strong reference in one would keep the model alive.
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for param in trainable:
            self._handles.append(_hooks.setdefault(param, param.register_post_accumulate_grad_hook(hook)))
        self._start_step()

    def finish(self, step: Step) -> None:
        self._start_step()

    def _start_step(self) -> None:
        self._queues: dict[Hashable, _Queue] = defaultdict(_Queue)
        self._arrived, self._backward = 0, -1

    def take(self, param: Tensor) -> None:
        """Its gradient is complete."""
        if (backward := backward_id()) != self._backward:
            self._backward = backward
            call_after_backward(self._on_end)
        if id(param) in self._deferred:
            self._queues["deferred"].params[id(param)] = param
            return
        # Each device has its own thread, and FSDP2 makes its gradients on a stream of its own.
        queue = self._queues[key := (param.device, type(param))]
        queue.params[id(param)] = param
        queue.elements += param.numel()
        self._arrived += 1
        # The last ones go with the deferred ones, since the end is near.
        if queue.elements >= self._enough and self._arrived != self._expected:
            self._update_queues([key])

    @never_compiled
    def _on_end(self) -> None:
        with _lock:
            if not is_in_reentrant_backward():
                self._update_queues(list(self._queues))

    def _update_queues(self, keys: Sequence[Hashable]) -> None:
        params = [p for key in keys for p in self._queues.pop(key).params.values() if p.grad is not None]
        if not params or (optimizer := self._optimizer()) is None:
            return
        if is_dtensor(params[0]) and params[0].is_cpu and params[0].device_mesh.device_type != "cpu":
            # Under CPU offload, torch 2.7's FSDP2 calls the hook while the gradient is still on its way.
            torch.accelerator.current_stream().synchronize()
        try:
            self._update(optimizer, params)
        except BaseException:
            # The backward pass ends here. A second gradient that is still queued would have `step()` raise as well.
            while self._queues:
                params += self._queues.popitem()[1].params.values()
            raise
        finally:
            for param in params:
                param.grad = None


def _on_gradient(reference: weakref.ref[StepInBackward], param: Tensor) -> None:
    """`never_compiled` costs more than all the rest of this, so it is used only where the compiler is at work."""
    if is_dynamo_compiling():
        _on_gradient_uncompiled(reference, param)
    elif control := reference():
        with _lock:
            control.take(param)


_on_gradient_uncompiled = never_compiled(_on_gradient)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
