"""Find what each rule selects, and give each parameter to the first. Report rules that shadow or overlap others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import NamedTuple

from optfactory._plan.selection import ParamIndex
from optfactory._problems import Policy, Problems, some
from optfactory._spec.spec import Rule, Spec


class Claim(NamedTuple):
    rule: Rule
    matched: Set[int]
    won: Set[int]
    rows: Mapping[int, int] = MappingProxyType({})
    """For a rule with `rows`: the bit mask of the rows that it selects in each parameter."""


def select_for_rules(spec: Spec, param_index: ParamIndex) -> list[Claim]:
    """A claim for each rule, which has so far won all that it selects."""
    claims = []
    for rule in spec.rules:
        on_empty = "ignore" if rule.allow_empty else spec.on_empty
        matched = param_index.select([rule.selector], on_empty)
        if rule.selector.has_rows:  # It makes no group, and takes nothing from later rules.
            claims.append(Claim(rule, set(), set(), param_index.rows(rule.selector, matched, on_empty)))
        else:
            claims.append(Claim(rule, matched, matched))
        if rule.selector.has_rows or spec.on_overlap == "merge":
            param_index.review([rule.selector], matched)
    return claims


def first_matches(
    spec: Spec, selected: Sequence[Claim], on_overlap: Policy, param_index: ParamIndex, problems: Problems
) -> list[Claim]:
    claims: list[Claim] = []
    taken: set[int] = set()
    for rule, matched, *_ in selected:
        claim = Claim(rule, matched, matched - taken)
        if not rule.selector.has_rows:
            param_index.review([rule.selector], claim.won)
        rivals = (
            [] if len(claim.won) == len(matched) else [c for c in claims if not c.won.isdisjoint(matched)]
        )
        if rivals and not claim.won:
            on_empty = "ignore" if rule.allow_empty else spec.on_empty
            param_index.report_empty(on_empty, rule.place, *_why_shadowed(claim, rivals, param_index))
        else:
            # A specific rule before a general one is a deliberate exception. Any other overlap may be a mistake.
            crossing = [rival for rival in rivals if not rival.won <= matched and _conflict(rival.rule, rule)]
            if crossing:
                problems.report(on_overlap, rule.place, *_why_overlapping(claim, crossing, param_index))
        claims.append(claim)
        taken |= claim.won
    return claims


def row_scales(claims: Sequence[Claim]) -> dict[int, dict[float, int]]:
    """For each parameter, the rows that have each scale. Here too the first match wins."""
    scales: dict[int, dict[float, int]] = {}
    for claim in claims:
        for at, rows in claim.rows.items():
            own = scales.setdefault(at, {})
            own[claim.rule.lr_scale] = own.get(claim.rule.lr_scale, 0) | (rows & ~sum(own.values()))
    return scales


def _conflict(first: Rule, second: Rule) -> bool:
    if first.allow_overlap or second.allow_overlap or not first.settings or not second.settings:
        return False
    effects = [
        (s.algorithm.name, s.options, s.curves, r.lr_scale, r.schedule)
        for r, s in ((first, first.settings), (second, second.settings))
    ]
    return effects[0] != effects[1]


def _why_shadowed(claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> tuple[str, str]:
    cause = f"{claim.rule.selector} gets no parameter: all that it matches went to {listed(rivals)}."
    params = param_index.inventory.params
    if all(len(params[at].names) > 1 for at in claim.matched):
        return (
            cause,
            f"{' and '.join(params[min(claim.matched)].names)} are tied: one parameter, in one group.",
        )
    return (
        cause,
        f"The first match wins, so put the more specific rule first. {_merge_hint(claim, rivals)}".strip(),
    )


def _why_overlapping(claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> tuple[str, str]:
    return (
        f"{claim.rule.selector} crosses {listed(rivals)}, with other settings. "
        f"The earlier rule wins what they share: {some(shortest_names(claim, rivals, param_index))}.",
        f"If that is meant, set allow_overlap: true on either rule. {_merge_hint(claim, rivals)}".strip(),
    )


def _merge_hint(claim: Claim, rivals: Sequence[Claim]) -> str:
    """Nothing unless the rule gives a setting that one of its rivals does not."""
    kept = [
        setting for setting in claim.rule.gives if any(setting not in rival.rule.gives for rival in rivals)
    ]
    return f"To give them its {some(kept)} as well, set on_overlap: merge." if kept else ""


def shortest_names(claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> list[str]:
    """What the rivals have won of the claim. Short names are easy to recognise, and likely to be outside the layers."""
    return sorted(param_index.names(set().union(*(rival.won & claim.matched for rival in rivals))), key=len)


def listed(claims: Sequence[Claim]) -> str:
    return some([f"{claim.rule.place.path} ({claim.rule.selector})" for claim in claims])
