"""Match a saved state to a live optimizer: exactly, for a resume, or by name, for a changed config.

Both ways check everything first, and give a state dict in the live layout for the class to load.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.state import StateSpec
from optfactory._checkpoint import dcp
from optfactory._checkpoint.format import CHECKPOINT, OUR_KEYS, USE_CARRY, position_of
from optfactory._checkpoint.live import LiveRun, factory_of, options_of, require_stage
from optfactory._checkpoint.reading import SavedParam, read_saved
from optfactory._checkpoint.settings import changed_options, own_counters, resumed_group, watched_options
from optfactory._plan.timeline import Position
from optfactory._problems import count, some, warn
from optfactory.optim._base import MOMENT_KEYS, BaseOptimizer
from optfactory.optim._groups import Entry, algorithm_of, entries
from optfactory.optim._moments import without_codes, wrong_codes
from optfactory.optim._muon import PARAM_LAYOUTS
from optfactory.optim._options import Group, State
from optfactory.optim._shards import sharded_like


@dataclass(frozen=True)
class LoadReport:
    """Parameter names, by what `load_optimizer_state` did."""

    loaded: tuple[str, ...]
    """Their state was carried over."""
    fresh: tuple[str, ...]
    """They are trained, and start without state."""
    dropped: tuple[str, ...]
    """Their saved state went unused: they are gone, never trained, or now need other state."""


class StateMatcher:
    def __init__(
        self,
        optimizer: Optimizer,
        run: LiveRun,
        state_dict: Any,
        model_names: Collection[str],
        withheld: Collection[str] = (),
    ) -> None:
        self._groups = optimizer.param_groups
        self._run = run
        self._state_dict = state_dict
        self._live = {entry.name: entry for entry in entries(optimizer)}
        self._saved = read_saved(
            state_dict, [entry.name for entry in entries(optimizer)], model_names, withheld
        )
        self._named = {param.name: param for param in self._saved if param.name}
        self._specs: dict[tuple[int, int], StateSpec] = {}
        self._doubts: list[str] = []
        self.took_other_rates = False

    def exactly(self) -> StateDict:
        """Saved settings win. The groups must hold the same parameters, in any order."""
        saved = self._paired_by_name() or self._paired_by_position()
        position = position_of(self._saved[0].group)
        if position and self._run.position:
            require_stage(self._run, position.stage, CHECKPOINT)
        groups = [self._resumed(group, saved) for group in self._groups]
        for name, entry in self._live.items():
            self._check_keys(saved[name], entry, saved[name].group)
            self._check_values(saved[name], entry, saved[name].group)
        self._warn_of_changes(groups, saved, position)
        return self._assemble({name: saved[name].state for name in self._live}, groups, position)

    def by_name(self) -> tuple[StateDict, LoadReport]:
        """The config's settings win. State follows each name wherever it fits."""
        if not (saved := self._named):
            raise CHECKPOINT.error(
                "it has no parameter names.", "Load it with optimizer.load_state_dict instead."
            )
        if not saved.keys() & self._live.keys():
            raise CHECKPOINT.error(
                f"none of its parameters ({some(saved)}) is in this optimizer ({some(self._live)})."
            )
        trained = [name for name, entry in self._live.items() if self._run.is_trained(name, entry.param)]
        shares_algorithm = not self._run.factories.keys().isdisjoint(
            p.group.get("optimizer") for p in self._saved
        )
        for name in filter(saved.__contains__, trained):
            self._decode_for_other_classes(saved[name], self._live[name])
        states = {
            name: saved[name].state
            for name in trained
            if name in saved and self._carries(saved[name], self._live[name], shares_algorithm)
        }
        position = position_of(self._saved[0].group)
        position = position if position and position.stage in self._run.stage_names else None
        report = LoadReport(
            loaded=tuple(states),
            fresh=tuple(name for name in trained if name not in states),
            dropped=tuple(name for name, param in saved.items() if param.state and name not in states),
        )
        groups = [self._with_counters(group, states) for group in self._groups]
        return self._assemble(states, groups, position), report

    # Which saved parameter and group is which.

    def _paired_by_name(self) -> dict[str, SavedParam]:
        saved, faults = self._named, []
        if unknown := [name for name in saved if name not in self._live]:
            faults.append(f"it has {some(unknown)}, which this optimizer lacks")
        if absent := [name for name in self._live if name not in saved]:
            faults.append(f"it lacks {some(absent)}")
        if saved and faults:
            raise CHECKPOINT.error(f"{', and '.join(faults)}.", USE_CARRY)
        return saved

    def _paired_by_position(self) -> dict[str, SavedParam]:
        """For llm-foundry's and torch's own state dicts, which have no names."""
        sizes = list(Counter(id(param.group) for param in self._saved).values())
        wanted = [len(group["params"]) for group in self._groups]
        if sizes != wanted:
            raise CHECKPOINT.error(
                f"its groups hold {sizes} parameters, and this optimizer's hold {wanted}.",
                "It has no names to go by, so build the optimizer from the config that it was saved with.",
            )
        return dict(zip(self._live, self._saved, strict=True))

    def _resumed(self, group: Group, saved: Mapping[str, SavedParam]) -> Group:
        names = group["param_names"]
        source = saved[names[0]].group
        moved = [name for name in names if saved[name].group is not source]
        if moved or len(source["params"]) != len(names):
            what = (
                f"{some(moved)} were not with {names[0]}"
                if moved
                else f"it had {count(len(source['params']), 'tensor')}"
            )
            raise CHECKPOINT.error(f"group {group.get('name')!r} was laid out otherwise: {what}.", USE_CARRY)
        algorithm = self._algorithm(group)
        if self._was_rerouted(saved[names[0]], group):
            cause = f"group {group.get('name')!r} was saved by {source['optimizer']}, and is now under {algorithm}."
            raise CHECKPOINT.error(cause, USE_CARRY)
        return resumed_group(group, source, algorithm, factory_of(self._run, group), self._option_keys(group))

    def _with_counters(self, group: Group, states: Mapping[str, State]) -> Group:
        """Some classes count their steps in the group, and their moments are wrong without that count."""
        sources = (self._named[name] for name in group["param_names"] if name in states)
        source = next((param.group for param in sources if not self._was_rerouted(param, group)), None)
        if source is None or factory_of(self._run, group).has_known_state:
            return group
        return group | own_counters(source)

    # Whether a parameter's state is whole, and fits.

    def _decode_for_other_classes(self, param: SavedParam, entry: Entry) -> None:
        """Ours convert eight-bit moments as they load them."""
        is_ours = issubclass(factory_of(self._run, entry.group).cls, BaseOptimizer)
        if (
            not is_ours
            and param.group.get("state_dtype") == "int8"
            and not wrong_codes(param.state, entry.param)
        ):
            param.state = without_codes(param.state, entry.param)

    def _carries(self, param: SavedParam, entry: Entry, shares_algorithm: bool) -> bool:
        """Whether its state fits the live options. State that fits neither those nor its own is an error."""
        spec, was_rerouted = self._spec(entry.group), self._was_rerouted(param, entry.group)
        if was_rerouted or spec.is_exact(entry.param):
            fits = not spec.wrong_keys(param.state, entry.param, allow_others=not was_rerouted)
        else:  # Only what the changed options add counts, since a trial's word alone may be wrong.
            before = self._spec(entry.group, param.group).missing_keys(param.state, entry.param)
            fits = set(spec.missing_keys(param.state, entry.param)) <= set(before)
        if was_rerouted and not fits and not shares_algorithm:
            self._refuse_keys(entry, spec.wrong_keys(param.state, entry.param, allow_others=False))
        if param.is_lost or not (was_rerouted or (fits and not param.record)):
            self._check_keys(param, entry, param.group)
        if fits:
            self._check_values(param, entry, entry.group)
        return fits and bool(param.state)

    def _check_keys(self, param: SavedParam, entry: Entry, options: Group) -> None:
        if not param.state:
            # A rank that holds nothing of a parameter is given no state for it.
            if param.is_lost and self._run.is_trained(entry.name, entry.param) and entry.param.numel():
                raise CHECKPOINT.error(
                    f"the state of {entry.name} is missing.", dcp.advice_on_lost_state(entry.param)
                )
        elif param.record:
            if missing := param.record.missing_keys(param.state):
                self._refuse_keys(entry, f"lacks {', '.join(missing)}")
            moments = {key for key in MOMENT_KEYS if param.state.get(key) is not None}
            if added := sorted(moments - param.record.shapes.keys()):
                self._refuse_keys(entry, f"has {', '.join(added)}")
        elif fault := (spec := self._spec(entry.group, options)).wrong_keys(param.state, entry.param):
            if spec.is_exact(entry.param):
                self._refuse_keys(entry, fault)
            self._doubts.append(f"{entry.name} {fault}")

    def _refuse_keys(self, entry: Entry, fault: str) -> None:
        algorithm = self._algorithm(entry.group)
        raise CHECKPOINT.error(
            f"the state of {entry.name} {fault}. It is incomplete, or not from {algorithm}."
        )

    def _check_values(self, param: SavedParam, entry: Entry, options: Group) -> None:
        if not param.state:
            return
        if param.had_state and dcp.kept_its_template(param.state, param.group, entry):
            raise CHECKPOINT.error(
                f"the moments of {entry.name} were not read, since it was saved with another state_dtype.",
                "Load it into an optimizer of the old config, and give its state_dict() to load_optimizer_state.",
            )
        if fault := (param.record or self._spec(entry.group, options)).wrong_value(param.state, entry.param):
            raise CHECKPOINT.error(f"the state of {entry.name} has the wrong shape: {fault}.")

    def _warn_of_changes(
        self, groups: Sequence[Group], saved: Mapping[str, SavedParam], position: Position | None
    ) -> None:
        changes = []
        for live, resumed in zip(self._groups, groups, strict=True):
            factory, keys = factory_of(self._run, live), self._option_keys(live)
            planned = self._run.planned_options.get(live.get("name", ""), {})
            if planned and not factory.has_known_state:
                keys = watched_options(planned, saved[live["param_names"][0]].group, factory)
            changed = changed_options(live, planned, resumed, keys)
            changes += [f"{live.get('name')}: {change}" for change in changed.values()]
            self.took_other_rates |= "lr" in changed
        if changes:
            warn(
                CHECKPOINT.say(
                    f"its settings differ from the config's, and win. {some(changes, 8)}.", USE_CARRY
                )
            )
        if self._doubts:
            cause = f"it has no record of its state, which holds less than a first step makes: {some(self._doubts, 2)}."
            warn(CHECKPOINT.say(cause, "It is loaded as it is, and may be incomplete."))
        if position and not self._run.position:
            warn(CHECKPOINT.say(f"it was saved in stage {position.stage!r}, but the config has no stages."))
        if self._run.position and not position:
            warn(CHECKPOINT.say(f"it has no stage, so the run goes on in {self._run.position.stage!r}."))

    def _assemble(
        self, states: Mapping[str, State], groups: Sequence[Group], position: Position | None
    ) -> StateDict:
        keys = {name: key for key, name in enumerate(self._live)}
        listed = {param.key for param in self._saved}
        state = {key: value for key, value in self._state_dict["state"].items() if key not in listed}
        for name, (_, param, group) in self._live.items():
            if found := states.get(name) or self._spec(group).initial_state(param):
                state[keys[name]] = {
                    k: sharded_like(v, param) if isinstance(v, Tensor) else v for k, v in found.items()
                }
        stage = position._asdict() if position and self._run.position else {}
        groups = [
            group | stage | {"params": [keys[name] for name in group["param_names"]]} for group in groups
        ]
        return {**self._state_dict, "state": state, "param_groups": groups}

    def _algorithm(self, group: Group) -> str:
        return algorithm_of(group, self._run.factories)

    def _was_rerouted(self, param: SavedParam, group: Group) -> bool:
        """A library may move a class between its modules, so only the ends of an import path count."""
        live = self._algorithm(group).split(".")
        saved = param.group.get("optimizer", self._algorithm(group)).split(".")
        return (saved[0], saved[-1]) != (live[0], live[-1])

    def _option_keys(self, group: Group) -> Collection[str]:
        planned = self._run.planned_options.get(group.get("name", ""))
        if planned is not None and not factory_of(self._run, group).has_known_state:
            return planned
        keys = [*self._spec(group).defaults, *(planned or ()), "maximize"]
        return dict.fromkeys(key for key in keys if key != PARAM_LAYOUTS)

    def _spec(self, group: Group, saved: Group | None = None) -> StateSpec:
        """What the live group's algorithm keeps under the live options, or under the `saved` ones."""
        saved = group if saved is None else saved
        if (key := (id(group), id(saved))) not in self._specs:
            factory = factory_of(self._run, group)
            merged = group | {name: value for name, value in saved.items() if name not in OUR_KEYS}
            try:
                self._specs[key] = StateSpec(factory, options_of(self._run, merged))
            except (ValueError, TypeError) as error:
                raise CHECKPOINT.error(f"{self._algorithm(group)} refuses its settings: {error}") from error
        return self._specs[key]
