"""`on_overlap: merge`: every rule that selects a parameter applies to it, and the first to give a setting wins it.

Each combination of rules that occurs becomes one rule, so the rest of planning sees one rule for each parameter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from optfactory._plan.rules import Claim, listed, shortest_names
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Problems, some
from optfactory._spec.settings import read_merged_settings
from optfactory._spec.spec import Rule, Spec


def merge_rules(
    spec: Spec, claims: Sequence[Claim], param_index: ParamIndex, problems: Problems
) -> list[Claim]:
    """A claim for each combination, in the order of its rules."""
    _check_settings(spec, claims, param_index, problems)
    numbers = defaultdict(list)
    for number, claim in enumerate(claims):
        for at in claim.matched:
            numbers[at].append(number)
    members = defaultdict(set)
    for at, own in numbers.items():
        members[tuple(own)].add(at)
    merged = []
    for combination, params in sorted(members.items()):
        with problems.collecting():
            example = param_index.names([min(params)])[0]
            rule = _merged([claims[number].rule for number in combination], spec, example, problems)
            merged.append(Claim(rule, params, params))
    return merged


def _merged(rules: Sequence[Rule], spec: Spec, example: str, problems: Problems) -> Rule:
    """`example` is the name of a parameter that all of `rules` select."""
    givers: dict[str, Rule] = {}
    for rule in rules:
        givers |= {setting: rule for setting in rule.gives if setting not in givers}
    lead = givers.get("optimizer", rules[0])
    return Rule(
        lead.place,
        lead.selector,
        spec.settings and read_merged_settings(givers, lead.place, spec.settings, example, problems),
        lr_scale=givers.get("lr_scale", lead).lr_scale,
        schedule=givers.get("schedule", lead).schedule,
        gives={setting: rule.gives[setting] for setting, rule in givers.items()},
        parts=tuple(rules),
    )


def _check_settings(spec: Spec, claims: Sequence[Claim], param_index: ParamIndex, problems: Problems) -> None:
    """Hold the rules that give one setting to what holds for all rules without `merge`."""
    winners: dict[str, dict[int, int]] = defaultdict(dict)  # By setting and parameter: the rule's number.
    won: dict[tuple[str, int], set[int]] = {}
    for number, claim in enumerate(claims):
        rule, matched = claim.rule, claim.matched
        rivals: dict[str, list[int]] = {}
        for setting in rule.gives:
            taken = winners[setting]
            rivals[setting] = sorted({taken[at] for at in matched if at in taken})
            won[setting, number] = {at for at in matched if at not in taken}
            taken.update(dict.fromkeys(won[setting, number], number))
        if matched and rule.gives and not any(won[setting, number] for setting in rule.gives):
            _report_no_effect(spec, claim, _claims_of(rivals, claims), param_index)
            continue
        for setting, numbers in rivals.items():
            # A specific rule before a general one is a deliberate exception.
            crossing = [
                Claim(claims[other].rule, claims[other].matched, won[setting, other])
                for other in numbers
                if not won[setting, other] <= matched and _disagree(claims[other].rule, rule, setting)
            ]
            if crossing:
                shared = some(shortest_names(claim, crossing, param_index))
                problems.warn(
                    rule.gives[setting].node.place,
                    f"{rule.selector} crosses {listed(crossing)}, with another {setting}. "
                    f"The earlier rule's holds for what they share: {shared}.",
                    "If that is meant, set allow_overlap: true on either rule.",
                )


def _claims_of(rivals: Mapping[str, Sequence[int]], claims: Sequence[Claim]) -> list[Claim]:
    return [claims[number] for number in sorted(set().union(*rivals.values()))]


def _report_no_effect(spec: Spec, claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> None:
    rule = claim.rule
    param_index.report_empty(
        "ignore" if rule.allow_empty else spec.on_empty,
        rule.place,
        f"{rule.selector} has no effect: all that it matches gets {some(rule.gives)} from {listed(rivals)}.",
        "The first rule that gives a setting wins it, so put the more specific rule first.",
    )


def _disagree(first: Rule, second: Rule, setting: str) -> bool:
    is_meant = first.allow_overlap or second.allow_overlap
    return not is_meant and first.gives[setting].value != second.gives[setting].value
