"""What all our optimizers share, whatever their update: options, declared state, and loading."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from optfactory._torch_private import called_by_dcp, never_compiled
from optfactory.optim import _moments
from optfactory.optim._groups import GroupFinder
from optfactory.optim._metrics import ReducesMetrics
from optfactory.optim._options import BACKEND, COMMON, FLAG, Allowed, Backend, Group, State

StateFields = dict[str, torch.dtype | type[int] | type[list[Any]]]
"""A parameter's state by key: a moment of the parameter's shape and this dtype, a count, or a history."""

MOMENT_KEYS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
)
"""Where the common algorithms keep their moments. Unlike a key that a user added, these tell whose state it is."""


class BaseOptimizer(GroupFinder, ReducesMetrics, Optimizer):
    """An optimizer that declares its state, so that making, loading and checking it need no trial step.

    Nothing that a step relies on is kept outside `state` and `param_groups`, so either may be replaced
    between steps.
    """

    decay: ClassVar[Literal["decoupled", "scaled"] | None] = "decoupled"
    """A step shrinks weights by `weight_decay * lr / initial_lr` (decoupled) or `weight_decay * lr`."""

    _allowed: ClassVar[Mapping[str, Allowed]] = COMMON
    _listed_when_set: ClassVar[frozenset[str]] = frozenset({"maximize"})
    """Options that groups hold only when they are on. DCP cannot load a checkpoint that lacks a group's key."""
    _ignored: ClassVar[frozenset[str]] = frozenset()
    """Arguments of another library's class of this name. A config may give them, and they have no effect."""

    _grad_factor: Tensor | None = None

    def __init__(self, params: ParamsT, backend: Backend, **defaults: Any) -> None:
        BACKEND.check("backend", backend)
        self.backend = backend
        self._check(defaults)
        super().__init__(params, {k: v for k, v in defaults.items() if v or k not in self._listed_when_set})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "backend": self.backend}

    # What a subclass defines.

    def _state_fields(self, group: Group, param: Tensor) -> StateFields:
        """The state that `param` has in `group`."""
        raise NotImplementedError

    def _update(self) -> None:
        """Move each trainable parameter that has a gradient."""
        raise NotImplementedError

    # Options.

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else.
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        if self.decay == "decoupled":
            param_group.setdefault("initial_lr", float(param_group["lr"]))

    def _check(self, options: Group) -> None:
        # ZeroRedundancyOptimizer copies all the constructor's arguments into each group.
        if options.get("backend", self.backend) != self.backend:
            raise ValueError("backend holds for the whole optimizer and cannot be set in a group")
        FLAG.check("maximize", options.get("maximize", False))
        for name, allowed in self._allowed.items():
            allowed.check(name, options[name])

    def _keep_and_lr(self, group: Group, scale: float = 1.0) -> tuple[float, float]:
        """The share of a weight that decay leaves, and the rate, at `scale` times the group's rate."""
        lr = float(group["lr"]) * scale
        if self.decay == "scaled":
            return 1 - group["weight_decay"] * lr, lr
        schedule = lr / float(group["initial_lr"]) if group.get("initial_lr") else 1.0
        return 1 - group["weight_decay"] * schedule, lr

    # State.

    def _new_state(self, param: Tensor, group: Group, but: Container[str] = ()) -> State:
        """The state that `param` starts with: zeros and empty lists."""
        state: State = {}
        for key, field in self._state_fields(group, param).items():
            if key not in but:
                state |= (
                    _moments.zeros(key, field, param) if isinstance(field, torch.dtype) else {key: field()}
                )
        return state

    def _state_for_a_step(self, state: State, param: Tensor, group: Group) -> State:
        """`state` with all that it lacks. Its moments follow a cast or a new option, as they do in a load."""
        held, fields = _moments.by_moment(state), self._state_fields(group, param)
        if not state or not held.keys() >= fields.keys() - {"step"}:
            state = self._new_state(param, group, but=held) | state
        is_cast = any(
            isinstance(f, torch.dtype) and k in held and held[k].dtype != f for k, f in fields.items()
        )
        return self._adopt_state(state, param, group) if is_cast else state

    def _complete_state(self, param: Tensor, group: Group) -> State:
        if state := self._state_for_a_step(self.state.get(param, {}), param, group):
            self.state[param] = state
        return state

    def _upgrade_state(self, state: State) -> State:
        """One parameter's saved state in our format, whether we, llm-foundry or Composer saved it."""
        state = {key: value for key, value in state.items() if value is not None}
        if "step" in state:
            state["step"] = int(state["step"])
        elif any(isinstance(value, Tensor) and value.dtype == torch.bfloat16 for value in state.values()):
            state["step"] = 1
        return state

    def _adopt_state(self, saved: State, param: Tensor, group: Group) -> State:
        """Saved state, in the dtypes and on the device that `param` has in `group`. Other keys come along."""
        stored = self._upgrade_state(saved)
        if fault := _moments.wrong_codes(stored, param):
            raise ValueError(f"saved {fault}")
        saved, fields = _moments.by_moment(stored), self._state_fields(group, param)
        state = {
            key: _on_device_of(value, param)
            for key, value in _moments.without_codes(stored, param, but=fields).items()
            if key not in (*fields, "step")
        }
        if saved.keys().isdisjoint({*fields, *MOMENT_KEYS, "step"}):
            return state  # The parameter has not taken a step yet.
        saved.setdefault("step", 1)  # Whoever kept no count has taken a step all the same.
        for key, field in fields.items():
            if key not in saved:
                raise ValueError(f"saved state lacks {key!r}, which {type(self).__name__} needs")
            if not isinstance(field, torch.dtype):
                state[key] = field(saved[key])
            elif getattr(saved[key], "shape", None) == param.shape:
                state |= _moments.converted(stored, key, field, param)
            else:
                raise ValueError(f"saved {key!r} does not have its parameter's shape, {tuple(param.shape)}")
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load as torch does, hooks included, but take the peers' formats and keep the state's dtype."""
        adopted: dict[Tensor, State] = {}

        def take_state(_: Optimizer, final: StateDict) -> StateDict:
            saved_groups = final["param_groups"]
            if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in self.param_groups]:
                return final  # torch says what is wrong.
            groups = [live | saved for live, saved in zip(self.param_groups, saved_groups, strict=True)]
            rest = dict(final["state"])
            for live, group in zip(self.param_groups, groups, strict=True):
                for param, key in zip(live["params"], group["params"], strict=True):
                    if state := self._adopt_state(rest.pop(key, {}), param, group):
                        adopted[param] = state
            return {**final, "state": rest, "param_groups": groups}

        # torch would cast all state to the parameter's dtype, so the state goes round it: out after
        # everyone else's pre-hooks, and in again before their post-hooks.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(adopted), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._forget_groups()

    # The step.

    @contextmanager
    def _gradients_scaled(self, factor: Tensor) -> Iterator[None]:
        """Steps inside this block act as if the gradients had been multiplied by `factor`."""
        self._grad_factor = factor
        try:
            yield
        finally:
            self._grad_factor = None

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each trainable parameter that has a gradient. Returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step()
        return loss

    @never_compiled  # Under torch.compile too, the kernels are called as they are.
    @torch.no_grad()
    def _step(self) -> None:
        refuse_capture(f"The step of {type(self).__name__}")
        self._forget_groups()
        if self.state or not called_by_dcp():
            self._update()
            return
        # DCP steps a new optimizer only to have it make its state. That must not count as a step.
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad and param.grad is not None:
                    self._complete_state(param, group)


def _on_device_of(value: Any, param: Tensor) -> Any:
    return value.to(param.device) if isinstance(value, Tensor) and value.ndim else value


def refuse_capture(what: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph: every replay would use the rates and the count of this "
            "one step. Capture only the forward and backward passes, and call step() after each replay."
        )


def has_known_state(cls: type) -> bool:
    """Whether the class is ours or torch's, whose state depends only on the options and the dimensions.

    Others may choose it by a tensor's size, make more as they go, or keep some outside `state`.
    """
    return cls.__module__.startswith(("torch.optim", "optfactory."))
