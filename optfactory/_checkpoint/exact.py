"""`load_state_dict`: the groups must hold the same parameters, in any order, and the saved settings win."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._checkpoint.fitting import fitted, has_other_algorithm, traits_as_saved
from optfactory._checkpoint.reading import Checkpoint, SavedParam
from optfactory._checkpoint.record import CHECKPOINT, USE_CARRY
from optfactory._checkpoint.settings import changed_options, resumed_group
from optfactory._checkpoint.state_checks import check_keys, check_not_lost, check_values
from optfactory._problems import count, some, warn
from optfactory._setup import Setup
from optfactory.optim._groups import entries
from optfactory.optim._options import Group


def fit_exactly(checkpoint: Checkpoint, optimizer: Optimizer, setup: Setup) -> tuple[StateDict, bool]:
    """The state dict for the class to load, and whether its learning rates differ from the config's."""
    algorithms, live = setup.algorithms, {entry.name: entry for entry in entries(optimizer)}
    saved = _paired_by_name(checkpoint, live) or _paired_by_position(checkpoint, optimizer)
    sources = [_saved_group(group, saved, algorithms.name(group)) for group in optimizer.param_groups]
    groups, doubts, changes, has_other_rates = [], [], [], False
    for group, source in zip(optimizer.param_groups, sources, strict=True):
        groups.append(resumed_group(group, source, algorithms))
        traits = traits_as_saved(group, source, algorithms)
        for name in group["param_names"]:
            if setup.trains(name, live[name].param):
                check_not_lost(saved[name], live[name], checkpoint.advice_on_lost_state)
            doubts.append(check_keys(saved[name], live[name], traits, algorithms.name(group)))
            check_values(saved[name], live[name], traits)
        changed = changed_options(group, source, groups[-1], algorithms)
        curves = setup.timeline.curves.get(group.get("name", ""), ())
        changes += [f"{group.get('name')}: {change}" for key, change in changed.items() if key not in curves]
        has_other_rates |= "lr" in changed
    if changes:
        warn(
            CHECKPOINT.say(f"its settings differ from the config's, and win. {some(changes, 8)}.", USE_CARRY)
        )
    if doubts := list(filter(None, doubts)):
        cause = f"it has no record of its state, which holds less than a first step makes: {some(doubts, 2)}."
        warn(CHECKPOINT.say(cause, "It is loaded as it is, and may be incomplete."))
    return fitted(checkpoint, {name: saved[name].state for name in live}, groups, algorithms), has_other_rates


def _paired_by_name(checkpoint: Checkpoint, live: Collection[str]) -> Mapping[str, SavedParam]:
    saved, faults = checkpoint.by_name, []
    if unknown := [name for name in saved if name not in live]:
        faults.append(f"it has {some(unknown)}, which this optimizer lacks")
    if absent := [name for name in live if name not in saved]:
        faults.append(f"it lacks {some(absent)}")
    if saved and faults:
        raise CHECKPOINT.error(f"{', and '.join(faults)}.", USE_CARRY)
    return saved


def _paired_by_position(checkpoint: Checkpoint, optimizer: Optimizer) -> Mapping[str, SavedParam]:
    """For llm-foundry's and torch's own state dicts, which have no names."""
    sizes = list(Counter(id(param.group) for param in checkpoint.params).values())
    wanted = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != wanted:
        raise CHECKPOINT.error(
            f"its groups hold {sizes} parameters, and this optimizer's hold {wanted}.",
            "It has no names to go by, so build the optimizer from the config that it was saved with.",
        )
    return dict(zip((entry.name for entry in entries(optimizer)), checkpoint.params, strict=True))


def _saved_group(group: Group, saved: Mapping[str, SavedParam], algorithm: str) -> Group:
    """The one that held just the parameters of `group`, under the same algorithm."""
    names: Sequence[str] = group["param_names"]
    source, label = saved[names[0]].group, f"group {group.get('name')!r}"
    moved = [name for name in names if saved[name].group is not source]
    if moved or len(source["params"]) != len(names):
        what = (
            f"{some(moved)} were not with {names[0]}"
            if moved
            else f"it had {count(len(source['params']), 'tensor')}"
        )
        raise CHECKPOINT.error(f"{label} was laid out otherwise: {what}.", USE_CARRY)
    if has_other_algorithm(saved[names[0]], algorithm):
        raise CHECKPOINT.error(
            f"{label} was saved by {source['optimizer']}, and is now under {algorithm}.", USE_CARRY
        )
    return source
