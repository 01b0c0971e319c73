"""Turn a resolved optimizer block into a `Spec`, recording every problem on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from optfactory._problems import ConfigError, Problems, nearest, quoted
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.algorithm import Algorithm, Catalog
from optfactory._spec.keys import (
    BLOCK_KEYS,
    CONTROL_KEYS,
    FREEZING_KEYS,
    MODEL_KEYS,
    RECIPE_KEYS,
    RULE_KEYS,
    RULE_SETTINGS,
    STAGE_KEYS,
    YIELDING_KEYS,
)
from optfactory._spec.names import named_by, spelt_out, with_our_kernels
from optfactory._spec.selectors import SELECTOR_KEYS, Selector, selector_from
from optfactory._spec.settings import (
    own_keys,
    read_extra,
    read_given_arguments,
    read_rule_settings,
    read_top_settings,
)
from optfactory._spec.spec import Freezing, Given, Rule, Settings, Spec, StageSpec
from optfactory._spec.values import ValueType

DEFAULT_GROUP = "default"


def parse_block(block: Node, catalog: Catalog, problems: Problems) -> Spec:
    entries = spelt_out(_set_entries(block.read()), "name", catalog, problems)
    catalog = with_our_kernels(entries, catalog, problems)
    fields = _read_fields(entries, _without(BLOCK_KEYS, {*FREEZING_KEYS, *YIELDING_KEYS}), problems)
    algorithm = top = None
    with problems.collecting():
        if "name" not in entries:
            raise _nameless(block)
        if "name" in fields:
            algorithm = catalog(fields["name"], entries["name"].place)
            extra = _first_extra(algorithm, fields.get("param_groups", ()))
            top = read_top_settings(algorithm, entries, block.place, extra, problems)
    fields |= _read_fields(entries, _left_to_us(MODEL_KEYS, algorithm), problems)
    if fields.get("scope") == ():
        problems.error(entries["scope"].place, "the scope is empty, so the optimizer would own nothing.")
    for selector in fields.get("scope", ()):
        if selector.has_rows:
            problems.error(selector.place, "a scope holds whole parameters.", "Choose rows with train_only.")
    fields |= _read_fields(entries, _left_to_us(RECIPE_KEYS, algorithm), problems)
    controls = {key: value for key in CONTROL_KEYS if (value := fields.pop(key, None)) is not None}

    rules, nodes, merges = [], fields.pop("param_groups", ()), fields.get("on_overlap") == "merge"
    candidates = [algorithm, *(_named_in(nodes, catalog) if merges else ())] if algorithm else []
    for node in nodes:
        with problems.collecting():
            rules.append(_parse_rule(node, candidates, None if merges else top, catalog, problems))
    stages: list[StageSpec] = []
    for index, node in enumerate(fields.pop("stages", ())):
        with problems.collecting():
            stages.append(_parse_stage(node, index, problems))
    _check_names(rules, {DEFAULT_GROUP: "the group of all other parameters"}, problems)
    _check_names(stages, {}, problems)

    rest: dict[str, Any] = _without(fields, {"name"}) | {"controls": controls}
    rest["control_places"] = {key: entries[key].place for key in controls}
    return Spec(block.place, top, _freezing(entries, problems), tuple(rules), tuple(stages), **rest)


def _set_entries(entries: Mapping[str, Node]) -> dict[str, Node]:
    """Without those of our own keys that a structured config has left at None."""
    ours = {*BLOCK_KEYS, *RULE_KEYS, *STAGE_KEYS} - YIELDING_KEYS
    return {key: node for key, node in entries.items() if not (key in ours and node.is_unset)}


def _left_to_us(
    keys: Mapping[str, ValueType[Any]], algorithm: Algorithm | None
) -> Mapping[str, ValueType[Any]]:
    return {key: keys[key] for key in own_keys(keys, algorithm)} if algorithm else keys


def _first_extra(algorithm: Algorithm, rules: Sequence[Node]) -> dict[str, Any]:
    for node in rules:
        with suppress(ConfigError):  # It is reported when the rule is parsed.
            if isinstance(node.value, dict) and (extra := read_extra(algorithm, node.value)):
                return extra
    return {}


def _named_in(rules: Sequence[Node], catalog: Catalog) -> list[Algorithm]:
    mappings = (node.value for node in rules if isinstance(node.value, dict))
    found = (
        named_by(spelt_out(rule, "optimizer", catalog, Problems()), "optimizer", catalog) for rule in mappings
    )
    return list(dict.fromkeys(filter(None, found)))


def _parse_rule(
    node: Node, candidates: Sequence[Algorithm], top: Settings | None, catalog: Catalog, problems: Problems
) -> Rule:
    """A rule that names no optimizer is written for the first of `candidates` that has all its arguments.

    Without `top`, only what the rule itself gives is read.
    """
    written = _set_entries(values.entries_of(node, "{param_str_match: norm, weight_decay: 0}"))
    entries = spelt_out(written, "optimizer", catalog, problems)
    name = _read_fields(entries, {"optimizer": RULE_SETTINGS["optimizer"]}, problems).get("optimizer")
    arguments = entries.keys() - RULE_KEYS.keys()
    fitting = (candidate for candidate in candidates if arguments <= candidate.arguments.keys())
    algorithm, settings, gives = next(chain(fitting, candidates), None), None, {}
    with problems.collecting():
        if name:
            algorithm = catalog(name, entries["optimizer"].place)
            gives["optimizer"] = Given(algorithm.name, entries["optimizer"])
        if algorithm:
            gives |= read_given_arguments(algorithm, entries, problems)
        if algorithm and top:
            settings = read_rule_settings(algorithm, entries, node.place, top, problems)
    fields = _read_fields(entries, _without(_left_to_us(RULE_SETTINGS, algorithm), {"optimizer"}), problems)
    gives |= {key: Given(fields[key], entries[key]) for key in ("lr_scale", "schedule") if key in fields}
    selector_keys = _left_to_us(SELECTOR_KEYS, algorithm)
    selector = selector_from({key: item for key, item in entries.items() if key in selector_keys}, node.place)
    if selector.has_rows:
        others = [
            key
            for key in entries
            if key not in (*selector_keys, "lr_scale", "name", "allow_empty", "allow_overlap")
        ]
        for key in others:
            if not entries[key].is_unset:
                problems.error(
                    entries[key].place,
                    f"{key} cannot differ from row to row.",
                    "A rule with rows takes only lr_scale.",
                )
        if "lr_scale" not in entries and not others:
            problems.error(
                node.place, "a rule with rows needs an lr_scale.", "To freeze rows, use disable_grad."
            )
    return Rule(node.place, selector, settings, gives=gives, algorithm=algorithm, **fields)


def _parse_stage(node: Node, index: int, problems: Problems) -> StageSpec:
    entries = _set_entries(values.entries_of(node, "{name: align, steps: 1000, train_only: projector}"))
    fields = _read_fields(entries, _without(STAGE_KEYS, FREEZING_KEYS), problems)
    for key, item in _without(entries, STAGE_KEYS).items():
        with problems.collecting():
            raise values.unknown_key(key, item, STAGE_KEYS, "a key of a stage")
    fields.setdefault("name", f"stage_{index}")
    return StageSpec(node.place, freezing=_freezing(entries, problems), **fields)


def _freezing(entries: Mapping[str, Node], problems: Problems) -> Freezing:
    """Read item by item, so that a bad one does not keep the others from being checked against the model."""
    selectors: dict[str, tuple[Selector, ...]] = defaultdict(tuple)
    for key, node in entries.items():
        if key not in FREEZING_KEYS:
            continue
        if key == "train_only" and node.value == []:
            problems.error(node.place, "an empty list leaves nothing to train.", "Use null for no limit.")
        items = [node.holding([item]) for item in node.value] if isinstance(node.value, list) else [node]
        for item in items:
            with problems.collecting():
                selectors[key] += FREEZING_KEYS[key].read(item)
    return Freezing(**selectors)


def _read_fields(
    entries: Mapping[str, Node], keys: Mapping[str, ValueType[Any]], problems: Problems
) -> dict[str, Any]:
    fields = {}
    for key, node in entries.items():
        if key in keys and not node.is_unset:
            with problems.collecting():
                fields[key] = keys[key].read(node)
    return fields


def _check_names(
    items: Sequence[Rule] | Sequence[StageSpec], taken: dict[str, str], problems: Problems
) -> None:
    for item in items:
        if item.name in taken:
            problems.error(
                item.place.child("name"), f"{quoted(item.name)} is the name of {taken[item.name]}."
            )
        elif item.name:
            taken[item.name] = item.place.path


def _nameless(block: Node) -> ConfigError:
    hint = "Give one such as 'name: adamw', at the top of the config or under 'optimizer'."
    for meant in ("name", "optimizer"):
        for key in nearest(meant, block.read()):
            hint = f"Is {quoted(key)} meant to be {quoted(meant)}?"
    return block.place.error("the optimizer has no name.", hint)


def _without(entries: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}
