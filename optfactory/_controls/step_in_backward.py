"""`step_in_backward`: update parameters as the backward pass completes their gradients, and free those."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from optfactory._controls.control import Control, Step, Update
from optfactory._runtime.discovery import is_in_reentrant_backward
from optfactory._runtime.needs import Capability, Obstacle
from optfactory._torch_private import backward_id, call_after_backward, never_compiled
from optfactory.optim._parts import elements_to_gather, waits_for_the_end

_hooks = WeakIdKeyDictionary()
"""Each parameter's hook. There is one at most, so that no two optimizers compete for a gradient."""


def remove_hooks(params: Sequence[Tensor]) -> None:
    """A new optimizer takes these parameters over, though an earlier one may not have been collected yet."""
    for param in params if _hooks else ():
        if handle := _hooks.pop(param, None):
            handle.remove()


class StepInBackward(Control):
    needs = frozenset({Capability.FINAL_GRADIENTS})
    needs_all_gradients = False
    takes_away = {  # noqa: RUF012
        Capability.ALL_GRADIENTS: Obstacle(
            "it needs all the gradients at once, and step_in_backward frees each as soon as it is used.",
            "Remove one of them.",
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
        uses = (
            Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False)) if model else Counter()
        )
        trainable = [param for param in params if param.requires_grad]
        self._optimizer, self._update = weakref.ref(optimizer), update
        # By a parameter's `id`: its elements, or 0 if it waits for the end of the backward pass.
        self._sizes = {
            id(p): 0 if waits_for_the_end(p.shape, uses[id(p)] > 1) else p.numel() for p in trainable
        }
        self._enough = elements_to_gather(sum(param.numel() for param in trainable))
        self._expected = sum(self._sizes.values())
        # The garbage collector does not see hooks, so a strong reference in one would keep the model alive.
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for param in trainable:
            self._handles.append(_hooks.setdefault(param, param.register_post_accumulate_grad_hook(hook)))
        self._start_step()

    def finish(self, step: Step) -> None:
        self._start_step()

    def _start_step(self) -> None:
        self._until_enough: dict[int, Tensor] = {}
        self._until_end: dict[int, Tensor] = {}
        self._waiting_elements = self._elements_seen = 0
        self._backward = -1

    def take(self, param: Tensor) -> None:
        """Its gradient is complete."""
        if (backward := backward_id()) != self._backward:
            self._backward = backward
            call_after_backward(self._on_end)
        size = self._sizes[id(param)]
        (self._until_enough if size else self._until_end)[id(param)] = param
        self._waiting_elements += size
        self._elements_seen += size
        # The last ones go with those that wait for the end, which is near.
        if size and self._waiting_elements >= self._enough and self._elements_seen != self._expected:
            self._update_waiting()

    @never_compiled
    def _on_end(self) -> None:
        if not is_in_reentrant_backward():
            self._until_enough, self._until_end = self._until_enough | self._until_end, {}
            self._update_waiting()

    def _update_waiting(self) -> None:
        params = [param for param in self._until_enough.values() if param.grad is not None]
        self._until_enough, self._waiting_elements = {}, 0
        if params and (optimizer := self._optimizer()) is not None:
            try:
                self._update(optimizer, params)
            finally:
                for param in params:
                    param.grad = None


def _on_gradient(reference: weakref.ref[StepInBackward], param: Tensor) -> None:
    """`never_compiled` costs more than all the rest of this, so it is used only where the compiler is at work."""
    if is_dynamo_compiling():
        _on_gradient_uncompiled(reference, param)
    elif control := reference():
        control.take(param)


_on_gradient_uncompiled = never_compiled(_on_gradient)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
