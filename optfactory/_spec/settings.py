"""Check optimizer arguments against the chosen algorithm, at the top and in rules."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from optfactory._problems import ConfigError, Place, Problems, did_you_mean, quoted
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.algorithm import Algorithm, Options
from optfactory._spec.argument_curves import at_the_extremes, at_the_start, curves_in, read_argument
from optfactory._spec.keys import BLOCK_KEYS, EXTRA, RULE_KEYS, YIELDING_KEYS
from optfactory._spec.spec import EXTRA_PREFIX, Given, Rule, Settings

_NOT_ARGUMENTS = {
    "params": "The parameters come from the model. Choose among them with param_groups and disable_grad.",
    "requires_grad": "To freeze parameters, list them under disable_grad.",
    "_target_": "In a rule, give the class's import path as optimizer.",
}
# What other tools call the recipe's keys.
_OTHER_NAMES = {
    **dict.fromkeys(
        (
            "scheduler",
            "lr_scheduler",
            "lr_scheduler_type",
            "warmup",
            "warmup_steps",
            "warmup_ratio",
            "t_warmup",
        ),
        "Write schedule, as in schedule: {name: cosine, warmup: 2%}.",
    ),
    **dict.fromkeys(
        ("max_grad_norm", "gradient_clip_val", "gradient_clipping", "grad_clip", "clip_grad"),
        "Write clip_grad_norm.",
    ),
    **dict.fromkeys(("max_steps", "max_duration", "num_training_steps"), "Write total_steps."),
    **dict.fromkeys(("global_batch_size", "global_train_batch_size"), "Write samples_per_step."),
}
_DECAY_MEANS = {
    "decoupled": "a share of the weight, whatever lr is",
    "scaled": "multiplied by lr",
    "gradient": "added to the gradient",
    None: "applied in its own way",
}


def own_keys(keys: Iterable[str], algorithm: Algorithm) -> list[str]:
    """Those of optfactory's `keys` that the algorithm leaves to it."""
    return [key for key in keys if key not in YIELDING_KEYS or key not in algorithm.arguments]


def read_extra(algorithm: Algorithm, entries: Mapping[str, Node]) -> dict[str, Any]:
    return EXTRA.read(entries["extra"]) if "extra" in entries and own_keys(["extra"], algorithm) else {}


def read_top_settings(
    algorithm: Algorithm, entries: Mapping[str, Node], place: Place, extra: Options, problems: Problems
) -> Settings | None:
    """The block's own arguments, or None where the algorithm cannot be built with them.

    Some constructors refuse a group that lacks a key of their own, so they are tried with a rule's `extra`.
    """
    given, places = _read_arguments(algorithm, entries, BLOCK_KEYS, problems)
    settings = _tried(Settings(algorithm, given, places, frozenset(), extra), entries, place, problems)
    return settings and replace(settings, extra={})


def read_given_arguments(
    algorithm: Algorithm, entries: Mapping[str, Node], problems: Problems
) -> dict[str, Given]:
    """The arguments and the keys under `extra` that a rule sets itself."""
    given, _ = _read_arguments(algorithm, entries, RULE_KEYS, problems)
    return {key: Given(value, entries[key]) for key, value in given.items()} | {
        EXTRA_PREFIX + key: Given(value, entries["extra"].read()[key])
        for key, value in read_extra(algorithm, entries).items()
    }


def read_merged_settings(
    givers: Mapping[str, Rule], place: Place, top: Settings, example: str, problems: Problems
) -> Settings | None:
    """As if one rule held each setting of `givers`. `example` is a parameter that they are for."""
    algorithm = (givers["optimizer"].algorithm if "optimizer" in givers else None) or top.algorithm
    entries, extra, known = {}, {}, len(problems.errors)
    for setting, rule in givers.items():
        value, node = rule.gives[setting]
        if setting.startswith(EXTRA_PREFIX):
            extra[setting.removeprefix(EXTRA_PREFIX)] = node
        elif rule.algorithm is algorithm or setting in algorithm.arguments or setting in RULE_KEYS:
            entries[setting] = node
        elif (setting, value) != ("weight_decay", 0):
            problems.error(
                node.place,
                f"this reaches {example}, whose optimizer, {algorithm.name}, has no {setting}.",
                "Leave those parameters out of this rule with exclude.",
            )
    # The first rule is often an exception, which is not meant to get the general rule's values.
    for setting, rule in givers.items():
        is_for_another = "optimizer" in rule.gives and rule.algorithm and rule.algorithm is not algorithm
        if is_for_another and setting in entries.keys() & algorithm.arguments.keys() - {"weight_decay"}:
            problems.warn(
                entries[setting].place,
                f"this is written for {rule.gives['optimizer'].value}, but reaches {example}, which "
                f"{givers['optimizer'].place.path} gives to {algorithm.name}.",
                f"Give that rule its own {setting}.",
            )
    if extra:
        entries["extra"] = Node(extra, place)
    settings = read_rule_settings(algorithm, entries, place, top, problems)
    if settings and "weight_decay" in entries and givers["weight_decay"].gives["weight_decay"].value:
        _check_meaning_of_decay(givers["weight_decay"], settings, top, example, problems)
    return settings if len(problems.errors) == known else None


def _check_meaning_of_decay(
    rule: Rule, settings: Settings, top: Settings, example: str, problems: Problems
) -> None:
    if not rule.algorithm or rule.algorithm is settings.algorithm:
        return
    meant = top.decay if rule.algorithm is top.algorithm else rule.algorithm.traits({}, {}).decay
    if meant is None or meant != settings.decay:
        name = settings.algorithm.name
        problems.error(
            settings.places["weight_decay"],
            f"this is written for {rule.algorithm.name}, where it is {_DECAY_MEANS[meant]}. But it reaches {example}, "
            f"and in {name} it is {_DECAY_MEANS[settings.decay]}.",
            f"Leave those parameters out with exclude, or add optimizer: {name} if it is meant for them.",
        )


def read_rule_settings(
    algorithm: Algorithm, entries: Mapping[str, Node], place: Place, top: Settings, problems: Problems
) -> Settings | None:
    given, places = _read_arguments(algorithm, entries, RULE_KEYS, problems)
    extra = read_extra(algorithm, entries)
    if algorithm.name == top.algorithm.name:
        for key in given:
            if key not in top.group_keys:
                problems.error(
                    places[key], f"{key} holds for the whole of {algorithm.name}.", "Set it at the top."
                )
        inherited = {**top.given, **top.curves}
    else:
        inherited = _inherited(algorithm, given, entries, place, top) | _direction(
            algorithm, entries, place, top
        )
    places = {key: top.places.get(key, place) for key in inherited} | places
    return _tried(
        Settings(algorithm, inherited | given, places, frozenset(), extra), entries, place, problems
    )


def _direction(
    algorithm: Algorithm, entries: Mapping[str, Node], place: Place, top: Settings
) -> dict[str, Any]:
    """`maximize` is about the objective, so it holds under every algorithm."""
    if not top.given.get("maximize") or _is_given("maximize", entries) or not algorithm.trains:
        return {}
    if "maximize" not in algorithm.arguments:
        raise place.error(
            f"{algorithm.name} has no maximize, so it would descend while {top.algorithm.name} ascends.",
            "Negate the loss instead.",
        )
    return {"maximize": True}


def _inherited(
    algorithm: Algorithm, given: Mapping[str, Any], entries: Mapping[str, Node], place: Place, top: Settings
) -> dict[str, Any]:
    """What a rule with another algorithm takes from the top: the rate, and decay if it means the same."""
    inherited = {
        key: top.curves.get(key, top.options.get(key))
        for key in ("lr", "weight_decay")
        if key in algorithm.arguments
    }
    inherited = {key: value for key, value in inherited.items() if value is not None}
    if "weight_decay" not in inherited or _is_given("weight_decay", entries):
        return inherited
    meaning = algorithm.traits(at_the_start(inherited | dict(given)), {}).decay
    if meaning is not None and meaning == top.decay:
        return inherited
    if "weight_decay" not in top.given:
        del inherited["weight_decay"]
    elif inherited["weight_decay"] != 0:
        decay = "curve" if "weight_decay" in top.curves else f"{inherited['weight_decay']:g}"
        raise place.error(
            f"{algorithm.name} cannot inherit weight_decay {decay}: in {top.algorithm.name} "
            f"it is {_DECAY_MEANS[top.decay]}; in {algorithm.name} it is {_DECAY_MEANS[meaning]}.",
            "Give this rule a weight_decay of its own.",
        )
    return inherited


def _is_given(key: str, entries: Mapping[str, Node]) -> bool:
    return key in entries and not entries[key].is_unset


def _read_arguments(
    algorithm: Algorithm, entries: Mapping[str, Node], ours: Iterable[str], problems: Problems
) -> tuple[dict[str, Any], dict[str, Place]]:
    given, ours = {}, own_keys(ours, algorithm)
    for key, node in entries.items():
        argument = algorithm.arguments.get(key)
        # A structured config has None for what it leaves unset. Some arguments give None a meaning of their own.
        if key in ours or (node.is_unset and argument and not argument.takes_none):
            continue
        if node.is_unset and not argument and key in (algorithm.on_our_kernels or algorithm).arguments:
            continue
        with problems.collecting():
            if key in algorithm.arguments:
                given[key] = read_argument(key, algorithm.arguments[key], node)
            elif key in algorithm.ignores:
                problems.warn(node.place, f"{key} has no effect on {algorithm.name}.", "It can be removed.")
            elif (misplaced := _misplaced(key, node)) and not (
                algorithm.takes_any_argument and key in YIELDING_KEYS
            ):
                raise misplaced
            elif algorithm.takes_any_argument:
                given[key] = values.ANYTHING.read(node)
                _check_spelling(algorithm, key, node, problems)
            elif key in _OTHER_NAMES:
                raise node.place.error(
                    f"{quoted(key)} is not a key here, nor an argument of {algorithm.name}.",
                    _OTHER_NAMES[key],
                )
            else:
                known = [*algorithm.arguments, *ours]
                raise values.unknown_key(key, node, known, f"a known key or an argument of {algorithm.name}")
    return given, {key: entries[key].place for key in given}


def _check_spelling(algorithm: Algorithm, key: str, node: Node, problems: Problems) -> None:
    """A constructor with `**kwargs` swallows a misspelt argument."""
    meant = difflib.get_close_matches(key, [*algorithm.arguments, *BLOCK_KEYS], n=1, cutoff=0.9)
    if meant or key in _OTHER_NAMES:
        problems.warn(
            node.place,
            f"{quoted(key)} is not among the arguments that {algorithm.name} names, and it may ignore others.",
            _OTHER_NAMES.get(key) or did_you_mean(meant),
        )


def _misplaced(key: str, node: Node) -> ConfigError | None:
    if key in _NOT_ARGUMENTS:
        return node.place.error(f"{key} cannot be set.", _NOT_ARGUMENTS[key])
    if key in BLOCK_KEYS:
        return node.place.error(f"{key} cannot be set in a rule.", "It belongs at the top of the block.")
    if key in RULE_KEYS:
        return node.place.error(
            f"{key} cannot be set at the top.", "It belongs in a rule under param_groups."
        )
    return None


def _tried(
    settings: Settings, entries: Mapping[str, Node], place: Place, problems: Problems
) -> Settings | None:
    """`settings` with their group keys, if the optimizer's constructor accepts them. torch checks no group."""
    curves = {key: value for key, value in settings.given.items() if curves_in(value)}
    settings = replace(settings, given=at_the_start(settings.given), curves=curves)
    algorithm, given, extra = settings.algorithm, settings.given, settings.extra
    missing = [key for key, argument in algorithm.arguments.items() if argument.required and key not in given]
    for key in missing:
        if not _is_given(key, entries):  # Else its value has been refused already.
            problems.error(place, f"{algorithm.name} needs a value for {key}.")
    if missing:
        return None
    try:
        settings = replace(settings, group_keys=algorithm.trial(given, extra, 2))
    except ValueError as error:
        own = [key for key in given if key in entries]
        culprit = next(
            (key for key in own if algorithm.accepts({k: v for k, v in given.items() if k != key}, extra)),
            None,
        )
        problems.error(
            settings.places[culprit] if culprit else place, f"{algorithm.name} refuses this: {error}"
        )
        return None
    _check_curves(settings, problems)
    return settings


def _check_curves(settings: Settings, problems: Problems) -> None:
    algorithm = settings.algorithm
    for key, written in settings.curves.items():
        if key not in settings.group_keys:
            problems.error(
                settings.places[key], f"{algorithm.name} reads {key} only once, so it cannot follow a curve."
            )
            continue
        known = len(problems.errors)
        for value in at_the_extremes(written):
            try:
                algorithm.trial({**settings.given, key: value}, settings.extra, 2)
            except ValueError as error:
                problems.error(
                    settings.places[key],
                    f"its curve reaches {value}, which {algorithm.name} refuses: {error}",
                )
        changes = [{key: value} for value in at_the_extremes(written)]
        if len(problems.errors) == known and (refusal := settings.traits.refusal_of_changes(changes)):
            problems.error(
                settings.places[key],
                f"{algorithm.name} cannot follow this curve, and raises {refusal}",
                "It may make its state in the first step, so keep the curve above 0.",
            )
