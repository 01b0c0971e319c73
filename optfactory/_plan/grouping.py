"""Make the parameter groups: the default one, then one for each rule, split only where scales differ."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from optfactory._plan.decisions import GroupDecision
from optfactory._plan.rules import Claim
from optfactory._problems import Place, Problems
from optfactory._spec.parse import DEFAULT_GROUP
from optfactory._spec.selectors import Selector
from optfactory._spec.spec import Rule, Settings, Spec


def lay_out_groups(
    spec: Spec, claims: Sequence[Claim], included: Set[int], scales: Mapping[int, float], problems: Problems
) -> tuple[GroupDecision, ...]:
    """Group the `included` parameters. No group is empty."""
    rest = set(included).difference(*(claim.won for claim in claims))
    owners: list[tuple[Rule | None, Set[int]]] = [(None, rest), *((c.rule, c.won & included) for c in claims)]
    # Reserve the names that rules give, so that a generated name never takes one.
    taken = {DEFAULT_GROUP, *(rule.name for rule in spec.rules if rule.name)}
    names: dict[int, str] = {}

    def name_of(rule: Rule) -> str:
        if id(rule) not in names:
            if len(rule.parts) > 1:
                names[id(rule)] = _unique("_and_".join(map(name_of, rule.parts)), taken)
            elif rule.parts:
                return name_of(rule.parts[0])
            else:
                names[id(rule)] = rule.name or _unique(_name_from(rule.selector), taken)
        return names[id(rule)]

    groups = []
    for rule, members in owners:
        settings = rule.settings if rule else spec.settings
        if not settings or not members:
            continue
        base = name_of(rule) if rule else DEFAULT_GROUP
        place = rule.place if rule else spec.place
        scale_place = rule.giver_of("lr_scale").place if rule and "lr_scale" in rule.gives else place
        parts = _split_by_scale(sorted(members), scales)
        for own_scale, part in parts.items():
            name = base if own_scale == 1 or len(parts) == 1 else _unique(f"{base}_x{own_scale:.3g}", taken)
            scale = own_scale * (rule.lr_scale if rule else 1.0)
            with problems.collecting():
                scaled = _scaled_options(settings, scale, scale_place)
                groups.append(GroupDecision(name, rule, place, settings, scale, scaled, tuple(part)))
    return tuple(groups)


def decide_constructors(
    spec: Spec, groups: Sequence[GroupDecision], problems: Problems
) -> dict[str, Settings]:
    """Each algorithm's constructor arguments: the top-level settings, or for a rule's, what its groups share."""
    constructors: dict[str, Settings] = {}
    for group in groups:
        settings, name = group.settings, group.settings.algorithm.name
        if spec.settings and name == spec.settings.algorithm.name:
            constructors[name] = spec.settings
            continue
        first = constructors.setdefault(name, settings)
        differing = {
            k for k in {*first.given, *settings.given} if first.options.get(k) != settings.options.get(k)
        }
        for key in sorted(differing - settings.group_keys):
            place = settings.places.get(key) or first.places[key]
            problems.error(place, f"{key} holds for the whole of {name}, so all its rules must agree on it.")
        # What only some groups set must not become the default of the others.
        shared = {k: v for k, v in first.given.items() if k in settings.given}
        constructors[name] = replace(first, given=shared, extra={})
    return constructors


def _split_by_scale(members: list[int], scales: Mapping[int, float]) -> dict[float, list[int]]:
    """The members by their scale: the unscaled first, the others in model order."""
    if not scales:
        return {1.0: members}
    # Products that differ only in their rounding are one scale.
    alike: dict[str, float] = {"1": 1.0}
    same = {
        scale: alike.setdefault(f"{scale:.12g}", scale) for scale in (1.0, *dict.fromkeys(scales.values()))
    }
    parts: dict[float, list[int]] = defaultdict(list, {1.0: []})
    for at in members:
        parts[same[scales.get(at, 1.0)]].append(at)
    return {scale: part for scale, part in parts.items() if part}


def _scaled_options(settings: Settings, scale: float, place: Place) -> dict[str, Any]:
    if scale == 1:
        return {}
    options = settings.options
    if not isinstance(options.get("lr"), int | float):
        if scale == 0:
            return {}
        raise place.error(f"a scale is folded into lr, and {settings.algorithm.name} has none here.")
    # Decoupled decay is multiplied by lr / initial_lr, where the scale cancels out. So scale it directly.
    keys = ("lr", "weight_decay") if settings.decay == "decoupled" else ("lr",)
    scaled = {key: options[key] * scale for key in keys}
    if not all(map(math.isfinite, scaled.values())):
        raise place.error(f"the scale {scale:g} makes the rate infinite.")
    if "step_sizes" in options:  # Rprop starts from lr, but then keeps its steps between these.
        scaled["step_sizes"] = tuple(size * scale for size in options["step_sizes"])
    return scaled


def _name_from(selector: Selector) -> str:
    """A name that is safe as a metric's key in any logger."""
    terms = selector.terms()
    words: Iterable[str] = (
        "_".join([key, *items] if key in ("layers", "ndim") else items)
        for key, items in terms.items()
        if key != "exclude"
    )
    text = re.sub(r"\\[a-zA-Z]|\\", "", "_".join(words))
    return re.sub(r"[^A-Za-z0-9.-]+", "_", text).strip("_.")[:60] or "rest"


def _unique(name: str, taken: set[str]) -> str:
    unique, copies = name, 1
    while unique in taken:
        copies += 1
        unique = f"{name}_{copies}"
    taken.add(unique)
    return unique
