"""What an optimizer class does. Ours declare it, and any other shows it in a trial when it is first asked."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._algorithms import experiments
from optfactory._algorithms.arguments import read_arguments
from optfactory._algorithms.temporaries import Temporaries
from optfactory._algorithms.trial import Trial, small_tensor
from optfactory._spec.algorithm import Decay
from optfactory.optim._base import BaseOptimizer
from optfactory.optim._moments import by_moment
from optfactory.optim._options import Group, State
from optfactory.optim._schema import Schema

_SECOND_MOMENT = re.compile(r"(^|_)(sq|square|var|variance|sum)($|_)")
# The other classes of torch.optim add the decay to the gradient, unless told otherwise.
_SCALED_IN_TORCH = ("AdamW", "Adafactor", "Muon")
_MOST_CACHED = 1024
_cached: dict[tuple[type, str], Traits] = {}


def traits_of(cls: type[Optimizer], arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    """For a class with its constructor's `arguments`, in a group with these `options`."""
    key = cls, repr((arguments, options))
    if key not in _cached:
        if len(_cached) >= _MOST_CACHED:
            _cached.clear()
        kind = _TorchTraits if is_torchs(cls) else Traits
        if issubclass(cls, BaseOptimizer):
            kind = _OwnTraits if cls.__module__.startswith("optfactory.") else _SubclassTraits
        _cached[key] = kind(Trial(cls, dict(arguments), dict(options)))
    return _cached[key]


def is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim")


class Traits:
    """Of another library's class. One that cannot take a trial, say for want of a GPU, is taken to be ordinary."""

    writes_into_groups = True
    """Whether it may keep counters in its groups, or rewrite their options."""

    def __init__(self, trial: Trial) -> None:
        self.cls, self._trial = trial.cls, trial
        self._schemas: dict[object, Schema | None] = {}
        self._temporaries: dict[torch.dtype, Temporaries] = {}
        self._samples: dict[object, State] = {}

    # Options.

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """What its constructor makes of the arguments. Raises what that raises for them, or for the options."""
        return self._trial.run([small_tensor()]).defaults

    def as_constructed(self, options: Mapping[str, Any]) -> Group:
        """These of its arguments, for a group. A constructor may change one, as GrokFastAdamW rescales `lr`."""
        changed = self._made_for_defaults_only if self.writes_into_groups else {}
        return {key: copy.deepcopy(changed[key]) if key in changed else options[key] for key in options}

    @cached_property
    def _made_for_defaults_only(self) -> Group:
        """What the constructor makes of each argument that it leaves as it is in a group."""
        arguments = self._trial.arguments
        with suppress(Exception):  # A scale may have taken lr to a value that only a group may have.
            in_group = {key: arguments[key] for key in arguments.keys() & self.defaults.keys()}
            group = (
                Trial(self.cls, arguments, {**self._trial.options, **in_group})
                .run([small_tensor()])
                .param_groups[0]
            )
            return {key: self.defaults[key] for key, value in in_group.items() if group[key] == value}
        return {}

    @cached_property
    def keys_after_a_step(self) -> Group:
        """A group as one step leaves it. Some classes add their count of steps only then."""
        with suppress(Exception):
            group = self._trial.run([small_tensor()], [1.0]).param_groups[0]
            return {key: value for key, value in group.items() if key != "params"}
        return {}

    @cached_property
    def decay(self) -> Decay | None:
        """None where it has no `weight_decay`, or applies it in its own way."""
        if "weight_decay" not in read_arguments(self.cls)[0]:
            return None
        if not is_torchs(self.cls) and _decay_ignores_size_of_rate(self.cls):  # type: ignore[arg-type]
            return "decoupled"
        owner = next(base for base in self.cls.__mro__ if "step" in vars(base) or is_torchs(base))
        if owner is Optimizer or not is_torchs(owner):
            return None
        is_scaled = owner.__name__ in _SCALED_IN_TORCH or self._trial.arguments.get("decoupled_weight_decay")
        return "scaled" if is_scaled else "gradient"

    # The step.

    @cached_property
    def follows_lr(self) -> bool:
        """False for a class that reads `lr` only in its first step, as Rprop does, or never."""
        return experiments.slows_down(self._trial, first_group=0, at_step=1)

    @cached_property
    def takes_several_rates(self) -> bool:
        """False for a class that refuses or ignores a second group's own `lr`, as Prodigy does."""
        return experiments.slows_down(self._trial, first_group=-1, at_step=0)

    @cached_property
    def takes_split_groups(self) -> bool:
        """False also for a class that needs just the groups that it was made with, as AdaBound does."""
        return self.follows_lr and experiments.slows_down(
            self._trial, first_group=-1, at_step=0, adds_a_group=True
        )

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether flattening, joining and sharding the weights leaves the result the same."""
        return experiments.is_elementwise(self._trial)

    @cached_property
    def steps_in_parts(self) -> bool:
        """Whether it can take a step in several calls, each for some of the parameters."""
        return self.takes_split_groups and experiments.steps_in_parts(self._trial)

    def refusal_of(self, is_sparse: bool) -> str:
        """What it raises in a step with a sparse gradient, or with a dense one, if that is the reason."""
        return self._refusals[is_sparse]

    @cached_property
    def _refusals(self) -> dict[bool, str]:
        refusals = {False: "", True: ""}
        for grad in (small_tensor() + 1, (small_tensor() + 1).to_sparse(1)):
            try:
                self._trial.run([small_tensor()], [[grad]])
            except Exception as error:
                refusals[grad.is_sparse] = str(error) if "sparse" in str(error).lower() else ""
        return refusals

    def refusal_of_changes(self, changes: Sequence[Mapping[str, Any]]) -> str:
        """What it raises if its group is changed in each of these ways, one step after another."""

        def error_of(changes: Sequence[Mapping[str, Any]]) -> str:
            try:
                self._trial.run(
                    [small_tensor()],
                    [1.0] * len(changes),
                    lambda step, groups: groups[0].update(changes[step]),
                )
            except Exception as error:
                return f"{type(error).__name__}: {error}"
            return ""

        error = error_of([{}, *changes])
        return "" if error and error_of([{}, {}]) else error

    def temporaries(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> int:
        """The bytes that a step of one group needs on a GPU, beyond its state. 0 where no trial can show them."""
        if dtype not in self._temporaries:
            self._temporaries[dtype] = Temporaries()
            with suppress(Exception):
                self._temporaries[dtype] = Temporaries.in_trial(self._trial_as_on_a_gpu(), dtype)
        return self._temporaries[dtype].nbytes([math.prod(shape) for shape in shapes])

    def _trial_as_on_a_gpu(self) -> Trial:
        return self._trial

    # State.

    def first_state(self, like: Tensor) -> State | None:
        """What one step leaves in the state of a parameter like this one. None if the class needs more to step."""
        with suppress(Exception):  # It may need a closure, second derivatives or a GPU.
            return dict(self._trial.run([like.detach().clone()], [0.0]).state_dict()["state"].get(0, {}))
        return None

    def sample_state(self, param: Tensor) -> State:
        """The state of a tiny parameter with this one's dtype and device. Empty if the class cannot step it."""
        if (key := (param.ndim, param.dtype, param.device)) not in self._samples:
            like = small_tensor(param.ndim, param.dtype).to(param.device)
            self._samples[key] = self.first_state(like) or {}
        return self._samples[key]

    def state_when_built(self, like: Tensor) -> State:
        """Nothing, but for a class such as Adagrad, which makes its state only in its constructor."""
        if not self._makes_state_when_built:
            return {}
        twin = like.detach().clone()
        return dict(self._trial.run([twin]).state.get(twin, {}))

    @cached_property
    def _makes_state_when_built(self) -> bool:
        return any(isinstance(key, Tensor) for key in self._trial.run([small_tensor()]).state)

    def schema(self, shape: Sequence[int], dtype: torch.dtype, device: str = "cpu") -> Schema | None:
        """Of a parameter's state. On the meta device it costs no memory, but some classes cannot step there."""
        if (key := (tuple(shape), dtype, device)) not in self._schemas:
            self._schemas[key] = self._find_schema(tuple(shape), dtype, device)
        return self._schemas[key]

    def _find_schema(self, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Schema | None:
        like = torch.ones(shape, dtype=dtype, device=device)
        state = self.first_state(like)
        return None if state is None else Schema.of(state, like, is_exact=False)

    def schema_to_check(self, state: State, param: Tensor) -> Schema | None:
        """A class may choose its state by a tensor's size, so a small trial serves only where it finds no fault."""
        small = self.schema(small_tensor(param.ndim).shape, torch.float32)
        if small is None or not (small.missing_keys(state) or small.wrong_value(state, param)):
            return small
        return self.schema(param.shape, param.dtype)

    def as_checked(self, state: State) -> State:
        """Saved state in the form that the schema describes."""
        return state

    def second_moments(self, dtype: str) -> list[str]:
        """The keys under which it keeps squares of gradients in `dtype`, beside weights of that dtype."""
        schema = self.schema(small_tensor().shape, getattr(torch, dtype))
        fields = schema.fields.items() if schema else ()
        return [key for key, field in fields if field == getattr(torch, dtype) and _SECOND_MOMENT.search(key)]


class _TorchTraits(Traits):
    """The state of torch's classes depends only on the options and the number of dimensions."""

    writes_into_groups = False

    @cached_property
    def steps_in_parts(self) -> bool:
        return self.cls is not torch.optim.LBFGS

    def _trial_as_on_a_gpu(self) -> Trial:
        """There they choose foreach unless told otherwise. Adafactor, which is meant to save memory, does not."""
        options = {**self.defaults, **self._trial.options}
        chooses = options.get("foreach", False) is None and options.get("fused") is None
        if chooses and self.cls.__name__ != "Adafactor":
            return self._trial._replace(options={**self._trial.options, "foreach": True})
        return self._trial

    def _find_schema(self, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Schema | None:
        small = small_tensor(len(shape), dtype)
        if shape != small.shape:
            schema = self.schema(small.shape, dtype)
            return schema and schema.resized(shape)
        state = self.first_state(small)
        return None if state is None else Schema.of(state, small)

    def schema_to_check(self, state: State, param: Tensor) -> Schema | None:
        return self.schema(param.shape, torch.float32)


class _SubclassTraits(Traits):
    """A user's subclass of one of ours declares its state, but may have changed the step."""

    cls: type[BaseOptimizer]

    @cached_property
    def decay(self) -> Decay | None:
        return self.cls.decay if "weight_decay" in read_arguments(self.cls)[0] else None

    @cached_property
    def is_elementwise(self) -> bool:
        """The trial goes without narrow state, whose rounding noise does depend on an element's place."""
        trial = self._trial._replace(options={**self._trial.options, "state_dtype": None})
        return self.cls._is_elementwise and experiments.is_elementwise(trial)

    def temporaries(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> int:
        return self.cls._temporaries(shapes)

    @cached_property
    def _instance(self) -> Any:
        return self._trial.run([small_tensor(0)])

    def first_state(self, like: Tensor) -> State | None:
        state: State = self._instance._new_state(like, self._instance.param_groups[0])
        return state

    def _find_schema(self, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Schema | None:
        like = torch.empty(shape, dtype=dtype, device="meta")
        schema: Schema = self._instance._schema(self._instance.param_groups[0], like)
        return schema

    def schema_to_check(self, state: State, param: Tensor) -> Schema | None:
        return self.schema(param.shape, param.dtype)

    def as_checked(self, state: State) -> State:
        # After an error here, the check names the value of the wrong type.
        with suppress(TypeError, ValueError, RuntimeError):
            state = self._instance._upgrade_state(state)
        return by_moment(state)


class _OwnTraits(_SubclassTraits):
    writes_into_groups = False
    follows_lr = takes_several_rates = takes_split_groups = steps_in_parts = True

    @cached_property
    def is_elementwise(self) -> bool:
        return self.cls._is_elementwise

    def refusal_of_changes(self, changes: Sequence[Mapping[str, Any]]) -> str:
        return ""


@cache
def _decay_ignores_size_of_rate(cls: type[Optimizer]) -> bool:
    """Whether a step with no gradient takes `weight_decay` of a weight away, as Composer's classes do."""
    decay, weight = 2**-14, small_tensor() + 1
    with suppress(Exception):  # A class that cannot take this step is not one of those.
        Trial(cls, {"lr": 1e-2, "weight_decay": decay}).run([weight], [0.0])
        return math.isclose(1 - weight.mean().item(), decay, rel_tol=0.01)
    return False
