"""Whether one parameter's saved state is whole, and fits the live parameter."""

from __future__ import annotations

from optfactory._algorithms.traits import Traits
from optfactory._checkpoint.reading import SavedParam
from optfactory._checkpoint.record import CHECKPOINT
from optfactory._problems import ConfigError
from optfactory.optim._groups import Entry
from optfactory.optim._moments import coded_keys, wrong_codes
from optfactory.optim._options import State
from optfactory.optim._schema import Schema


def check_not_lost(saved: SavedParam, entry: Entry, advice: str) -> None:
    # A rank that holds nothing of a parameter is given no state for it.
    if saved.had_state and not saved.state and entry.param.numel():
        raise CHECKPOINT.error(f"the state of {entry.name} is missing.", advice)


def check_keys(saved: SavedParam, entry: Entry, traits: Traits, algorithm: str) -> str:
    """Raise where the schema is exact. Where it is only what a trial has shown, return the doubt."""
    schema, state = _schema_and_state(saved, entry, traits)
    if schema is None or not (fault := schema.wrong_keys(state)):
        return ""
    if schema.is_exact:
        raise wrong_keys_error(entry, fault, algorithm)
    return f"{entry.name} {fault}"


def check_values(saved: SavedParam, entry: Entry, traits: Traits) -> None:
    fault = ""
    if saved.group.get("state_dtype") == "int8" and coded_keys(saved.state):
        if "step" not in saved.state:
            raise CHECKPOINT.error(f"the state of {entry.name} lacks step. It is incomplete.")
        fault = wrong_codes(saved.state, entry.param)
    schema, state = _schema_and_state(saved, entry, traits)
    if fault := fault or (schema.wrong_value(state, entry.param) if schema else ""):
        raise CHECKPOINT.error(f"the state of {entry.name} has the wrong shape: {fault}.")


def wrong_keys_error(entry: Entry, fault: str, algorithm: str) -> ConfigError:
    return CHECKPOINT.error(f"the state of {entry.name} {fault}. It is incomplete, or not from {algorithm}.")


def _schema_and_state(saved: SavedParam, entry: Entry, traits: Traits) -> tuple[Schema | None, State]:
    """The checkpoint's own record wins over what the algorithm is known to keep."""
    if saved.schema or not saved.state:
        return saved.schema if saved.state else None, saved.state
    state = traits.as_checked(saved.state)
    return traits.schema_to_check(state, entry.param), state
