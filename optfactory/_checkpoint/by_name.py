"""`load_optimizer_state`: state follows each name wherever it fits, and the config's settings win."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.traits import Traits
from optfactory._checkpoint.fitting import fitted, has_other_algorithm, traits_as_saved
from optfactory._checkpoint.reading import Checkpoint, SavedParam
from optfactory._checkpoint.record import CHECKPOINT
from optfactory._checkpoint.settings import own_counters
from optfactory._checkpoint.state_checks import check_keys, check_not_lost, check_values, wrong_keys_error
from optfactory._problems import some
from optfactory._setup import Setup
from optfactory.optim._base import BaseOptimizer
from optfactory.optim._groups import Entry, entries
from optfactory.optim._moments import without_codes, wrong_codes
from optfactory.optim._options import State


@dataclass(frozen=True)
class LoadReport:
    """What `load_optimizer_state` did, as three tuples of parameter names.

    Attributes:
        loaded: Their state was carried over.
        fresh: They train, now or in a later stage, and start without state.
        dropped: Their saved state went unused: they are gone, never train, or now need other state.
    """

    loaded: tuple[str, ...]
    fresh: tuple[str, ...]
    dropped: tuple[str, ...]


LoadReport.__module__ = "optfactory"  # For pickles: see `_pickles`.


def fit_by_name(checkpoint: Checkpoint, optimizer: Optimizer, setup: Setup) -> tuple[StateDict, LoadReport]:
    saved, live = checkpoint.by_name, {entry.name: entry for entry in entries(optimizer)}
    algorithms = setup.algorithms
    trained = dict.fromkeys(name for name, entry in live.items() if setup.trains(name, entry.param))
    if not saved:
        raise CHECKPOINT.error(
            "it has no parameter names.",
            "Pass like=, an optimizer over this model with the groups of the one that saved it.",
            "If the groups have not changed, optimizer.load_state_dict loads it by position.",
        )
    if not saved.keys() & live.keys():
        raise CHECKPOINT.error(f"none of its parameters ({some(saved)}) is in this optimizer ({some(live)}).")
    is_foreign = algorithms.constructors.keys().isdisjoint(
        param.group.get("optimizer") for param in saved.values()
    )
    states, groups = {}, []
    for group in optimizer.param_groups:
        algorithm, traits, counters = algorithms.name(group), algorithms.traits(group), None
        as_saved: dict[int, Traits] = {}
        for name in group["param_names"]:
            if name not in saved or name not in trained:
                continue
            param, entry = saved[name], live[name]
            check_not_lost(param, entry, checkpoint.advice_on_lost_state)
            is_rerouted = has_other_algorithm(param, algorithm)
            if not is_rerouted and id(param.group) not in as_saved:
                as_saved[id(param.group)] = traits_as_saved(group, param.group, algorithms)
            if _fits(param, entry, traits, as_saved.get(id(param.group)), algorithm, is_foreign):
                states[name] = param.state
                if counters is None and not is_rerouted:
                    counters = own_counters(param.group)
        # Some classes count their steps in the group, and their moments are wrong without that count.
        groups.append(group | (counters or {}))
    return fitted(checkpoint, states, groups, algorithms), _report(saved, states, trained)


def _fits(
    saved: SavedParam, entry: Entry, traits: Traits, as_saved: Traits | None, algorithm: str, is_foreign: bool
) -> bool:
    """Whether the state fits the live options. State that fits neither those nor its own is an error.

    `as_saved` is None for state of another algorithm. That is an error too if the whole checkpoint `is_foreign`.
    """
    if not saved.state:
        return False
    # Our classes convert eight-bit moments as they load them.
    is_coded = saved.group.get("state_dtype") == "int8" and not wrong_codes(saved.state, entry.param)
    if is_coded and not issubclass(traits.cls, BaseOptimizer):
        saved.state = without_codes(saved.state, entry.param)
    state, fault = traits.as_checked(saved.state), ""
    # Under the same options, what a trial of another library's class finds lacking proves nothing.
    if as_saved is not traits or not traits.writes_into_groups:
        fault = _new_fault(state, entry, traits, as_saved)
    if fault and as_saved is None and is_foreign:
        raise wrong_keys_error(entry, fault, algorithm)
    if as_saved and (fault or saved.schema):
        check_keys(saved, entry, as_saved, algorithm)
    if not fault:
        check_values(saved, entry, traits)
    return not fault


def _new_fault(state: State, entry: Entry, traits: Traits, as_saved: Traits | None) -> str:
    if (schema := traits.schema_to_check(state, entry.param)) is None:
        return ""
    if as_saved and not schema.is_exact:  # Only what the changed options add counts.
        before = as_saved.schema_to_check(state, entry.param)
        if set(schema.missing_keys(state)) <= set(before.missing_keys(state) if before else ()):
            return ""
    return schema.wrong_keys(state, allow_others=as_saved is not None)


def _report(saved: Mapping[str, SavedParam], loaded: Collection[str], trained: Collection[str]) -> LoadReport:
    return LoadReport(
        loaded=tuple(loaded),
        fresh=tuple(name for name in trained if name not in loaded),
        dropped=tuple(name for name, param in saved.items() if param.state and name not in loaded),
    )
