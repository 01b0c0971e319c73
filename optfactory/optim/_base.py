"""What all our optimizers share, whatever their update: options, declared state, and loading."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar, Literal, SupportsIndex, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from optfactory._runtime.discovery import checkpoint_calls
from optfactory._torch_private import never_compiled
from optfactory.optim import _moments
from optfactory.optim._groups import GroupFinder
from optfactory.optim._metrics import ReducesMetrics
from optfactory.optim._options import BACKEND, COMMON, FLAG, Allowed, Backend, Group, State
from optfactory.optim._schema import MOMENT_KEYS, Field, Schema

StateFields = dict[str, Field]
Update = Callable[[], None]


class PicklesByPublicName:
    """Pickle a class as `optfactory.optim.<name>`, so that pickles still load if its private module moves."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        package = sys.modules["optfactory"]
        reduced: Any = super().__reduce_ex__(max(int(protocol), 2))
        make, arguments, *rest = reduced
        if getattr(package.optim, type(self).__name__, None) is type(self):
            make, arguments = package._new_public_object, ("optfactory.optim", type(self).__name__)
        return make, arguments, *rest


class BaseOptimizer(PicklesByPublicName, GroupFinder, ReducesMetrics, Optimizer):
    """An optimizer that declares its state, so that making, loading and checking it need no trial step.

    Nothing that a step relies on is kept outside `state` and `param_groups`, so either may be replaced
    between steps.
    """

    decay: ClassVar[Literal["decoupled", "scaled"] | None] = "decoupled"
    """A step shrinks weights by `weight_decay * lr / initial_lr` (decoupled) or `weight_decay * lr`."""

    _allowed: ClassVar[Mapping[str, Allowed]] = COMMON
    _listed_when_set: ClassVar[frozenset[str]] = frozenset({"maximize"})
    """Options that are keys of a group only when true. DCP cannot load a checkpoint that lacks a group's key."""
    _ignored: ClassVar[frozenset[str]] = frozenset()
    """Arguments of another library's class of this name. A config may give them, and they have no effect."""
    _is_elementwise: ClassVar[bool] = False
    """Whether the result is the same on flattened, concatenated and arbitrarily sharded weights."""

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

    @classmethod
    def _temporaries(cls, shapes: Sequence[Sequence[int]]) -> int:
        """The bytes that a step of such weights needs on a GPU, beyond their state."""
        return 0

    def _checked_update(self) -> Update:
        """Raise now for anything that would stop the update halfway, and return a function that runs the update."""
        return self._update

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
        """What weight decay multiplies a weight by, and the learning rate, which is `scale * group["lr"]`."""
        lr = float(group["lr"]) * scale
        if self.decay == "scaled":
            return 1 - group["weight_decay"] * lr, lr
        schedule = lr / float(group["initial_lr"]) if group.get("initial_lr") else 1.0
        return 1 - group["weight_decay"] * schedule, lr

    # State.

    def _new_state(self, param: Tensor, group: Group, but: Container[str] = ()) -> State:
        """The state that `param` starts with: zeros and empty lists."""
        return Schema(
            {key: f for key, f in self._state_fields(group, param).items() if key not in but}
        ).new_state(param)

    def _state_for_a_step(self, state: State, param: Tensor, group: Group) -> State:
        """`state` with missing keys filled in, and its moments cast if the model's dtype or `state_dtype` changed."""
        present, fields = _moments.by_moment(state), self._state_fields(group, param)
        if not state or not present.keys() >= fields.keys() - {"step"}:
            state = self._new_state(param, group, but=present) | state
        is_cast = any(
            isinstance(f, torch.dtype) and k in present and present[k].dtype != f for k, f in fields.items()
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
        return state

    def _schema(self, group: Group, param: Tensor) -> Schema:
        """`step` is optional where it only seeds stochastic rounding, so that dtypes may change on a resume."""
        in_float32 = self._state_fields(
            group | {"state_dtype": None}, torch.empty(param.shape, dtype=torch.float32, device="meta")
        )
        return Schema(self._state_fields(group, param), optional={"step"} - in_float32.keys())

    def _adopt_state(self, saved: State, param: Tensor, group: Group) -> State:
        """Convert `saved` to the dtypes and the device that `param` needs in `group`. Unknown keys are kept."""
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
        if "step" not in saved and "step" in self._schema(group, param).optional:
            saved["step"] = 1  # It has moments, so it has taken at least one step.
        for key, field in fields.items():
            if key not in saved:
                raise ValueError(f"saved state lacks {key!r}, which {type(self).__name__} needs")
            if isinstance(field, type):
                state[key] = field(saved[key])
            elif isinstance(field, torch.dtype) and getattr(saved[key], "shape", None) == param.shape:
                state |= _moments.converted(stored, key, field, param)
            else:
                raise ValueError(f"saved {key!r} does not have its parameter's shape, {tuple(param.shape)}")
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load as torch does, hooks included, but accept llm-foundry's and Composer's state, and keep its dtype."""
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

        # torch would cast all state to the parameter's dtype. So take the state out after all other
        # pre-hooks, and put it back before all other post-hooks.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(adopted), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._forget_groups()

    # The step.

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each trainable parameter that has a gradient. Returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._make(self._prepare())
        return loss

    @never_compiled  # Under torch.compile too, the kernels are called as they are.
    @torch.no_grad()
    def _prepare(self) -> Update:
        refuse_capture(f"The step of {type(self).__name__}")
        self._forget_groups()
        # A checkpointer steps a new optimizer only to have it make its state. That must not count as a step.
        if not self.state and checkpoint_calls():
            return self._make_state
        return self._checked_update()

    @never_compiled
    @torch.no_grad()
    def _make(self, update: Update) -> None:
        update()

    def _make_state(self) -> None:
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
