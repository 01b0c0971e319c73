"""A saved group's settings: check them, merge them with the live group, and tell which the config has changed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from optfactory._algorithms.arguments import read_arguments
from optfactory._algorithms.groups import Algorithms
from optfactory._checkpoint.record import CHECKPOINT, GroupRecord
from optfactory._problems import some
from optfactory._spec.keys import RESERVED_GROUP_KEYS
from optfactory.optim._muon import PARAM_LAYOUTS
from optfactory.optim._options import Group
from optfactory.optim._schema import is_amount, leaves

# Every release of an optimizer that has one of these saves it.
_CORE_OPTIONS = ("lr", "betas", "momentum", "eps", "weight_decay")
SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def resumed_group(live: Group, saved: Group, algorithms: Algorithms) -> Group:
    """The live group with the saved settings."""
    record, algorithm, options = GroupRecord.of(saved), algorithms.name(live), _option_keys(live, algorithms)
    cls = algorithms.planned_traits(live).cls
    expected = [key for key in _CORE_OPTIONS if key in options] + [*(record.planned or ()), *record.added]
    if missing := [key for key in dict.fromkeys(expected) if key not in saved]:
        raise CHECKPOINT.error(
            f"a group lacks {some(missing)}. It is incomplete, or was not saved by {algorithm}."
        )
    settings = {
        key: _like(value, live.get(key)) for key, value in saved.items() if key not in RESERVED_GROUP_KEYS
    }
    for key in (*_CORE_OPTIONS, "initial_lr"):
        # Some classes give None a meaning, and the config may have changed from that.
        default = getattr(read_arguments(cls)[0].get(key), "default", 0)
        may_be_none = "None" in (record.planned or {}).get(key, repr(default))
        if key in settings and key in live and not _can_replace(settings[key], live[key], may_be_none):
            raise CHECKPOINT.error(f"a group's {key} is {settings[key]!r}.")
    if getattr(cls, "decay", None) == "decoupled" and "initial_lr" not in saved:
        raise CHECKPOINT.error(
            f"a group lacks initial_lr, so it was not saved by {algorithm}, and its weight_decay means "
            "something else."
        )
    if "initial_lr" in live:
        settings.setdefault("initial_lr", settings.get("lr"))
    if record.planned is not None:
        # A counter that the class has added since belongs to the steps that this load undoes.
        live = {
            key: live[key] for key in live if key in (*RESERVED_GROUP_KEYS, *SCHEDULER_KEYS, *options, *saved)
        }
    return live | settings


def _option_keys(group: Group, algorithms: Algorithms) -> Collection[str]:
    """The keys that a config can set in the group."""
    keys = [*(algorithms.planned(group) or algorithms.planned_traits(group).defaults), "maximize"]
    return dict.fromkeys(key for key in keys if key != PARAM_LAYOUTS)


def own_counters(saved: Group) -> Group:
    """What a class has written into a group since the build, such as a count of steps or an estimate of the rate."""
    record, now = GroupRecord.of(saved), spell_options(saved)
    changed = [key for key, text in (record.planned or {}).items() if now.get(key, text) != text]
    return {key: saved[key] for key in (*changed, *record.added) if key in saved and key not in _CORE_OPTIONS}


def added_keys(group: Group, planned: Group) -> list[str]:
    return [key for key in group if key not in (*planned, *RESERVED_GROUP_KEYS, *SCHEDULER_KEYS)]


def changed_options(live: Group, source: Group, resumed: Group, algorithms: Algorithms) -> dict[str, str]:
    """The options in which the config differs from the checkpoint, leaving out what a scheduler has moved."""
    # OneCycleLR and CyclicLR cycle the momentum, and OneCycleLR replaces initial_lr.
    cycled = {"initial_lr", "betas", "momentum"} if "max_momentum" in resumed else {"initial_lr"}
    if "max_lr" in resumed and "max_lr" not in live:
        cycled.add("lr")
    saved, current = _before_any_schedule(resumed), _before_any_schedule(live)
    changes, planned = {}, algorithms.planned(live)
    for key in _compared_keys(live, source, algorithms):
        if key in cycled or key not in saved or key not in current:
            continue
        # Going back to what the config gave, as Lightning does after its search for a rate, is no change.
        if plain(saved[key]) not in (plain(current[key]), plain(planned.get(key, current[key]))):
            changes[key] = f"{key} is {plain(saved[key])!r}, not {plain(current[key])!r}"
    return changes


def _before_any_schedule(group: Group) -> Group:
    return {"maximize": False, **group, "lr": group.get("initial_lr", group.get("lr"))}


def spell_options(options: Group) -> dict[str, str]:
    """Each value as text. An object's would differ from process to process, so it has none."""

    def spell(value: Any) -> str:
        return (
            repr(value)
            if all(leaf is None or isinstance(leaf, Number | str) for leaf in leaves(value))
            else ""
        )

    return {key: spell(plain(value)) for key, value in options.items() if key not in RESERVED_GROUP_KEYS}


def _compared_keys(live: Group, saved: Group, algorithms: Algorithms) -> Collection[str]:
    """The options in which a difference comes from the config. A class may have rewritten the others itself."""
    planned = algorithms.planned(live)
    if not planned or not algorithms.planned_traits(live).writes_into_groups:
        return _option_keys(live, algorithms)
    if (before := GroupRecord.of(saved).planned) is not None:
        return [key for key, text in spell_options(planned).items() if before.get(key, text) != text]
    given = algorithms.constructors[algorithms.name(live)][1]
    return [key for key, value in planned.items() if value is not None and key in (*given, *_CORE_OPTIONS)]


def plain(value: Any) -> Any:
    """`value` with Python's numbers for tensors and tuples for lists, so that `==` compares it."""
    if isinstance(value, Tensor):
        return plain(value.tolist())
    return tuple(map(plain, value)) if _is_list(value) else value


def _like(saved: Any, live: Any) -> Any:
    """llm-foundry saves `betas` as it came from the config: a list, or OmegaConf's."""
    return tuple(saved) if _is_list(saved) and isinstance(live, tuple) else saved


def _can_replace(saved: Any, live: Any, may_be_none: bool) -> bool:
    """Whether a saved option has as many numbers as the live one."""
    if saved is None and may_be_none:
        return True
    if _is_list(live):
        is_as_long = _is_list(saved) and len(saved) == len(live)
        return is_as_long and all(_can_replace(*pair, may_be_none) for pair in zip(saved, live, strict=True))
    return not is_amount(live) or is_amount(saved)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
