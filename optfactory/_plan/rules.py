"""Give each parameter to the first rule that selects it, and report rules that shadow or overlap others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import NamedTuple

from optfactory._plan.selection import ParamIndex
from optfactory._problems import Problems, some
from optfactory._spec.spec import Rule, Spec


class Claim(NamedTuple):
    rule: Rule
    matched: Set[int]
    won: Set[int]
    rows: Mapping[int, int] = MappingProxyType({})
    """For a rule with `rows`: the bit mask of the rows that it selects in each parameter."""


def apply_rules(spec: Spec, param_index: ParamIndex, problems: Problems) -> list[Claim]:
    claims: list[Claim] = []
    taken: set[int] = set()
    for rule in spec.rules:
        on_empty = "ignore" if rule.allow_empty else spec.on_empty
        matched = param_index.select([rule.selector], on_empty)
        if rule.selector.has_rows:  # It makes no group, and takes nothing from later rules.
            claims.append(Claim(rule, set(), set(), param_index.rows(rule.selector, matched, on_empty)))
            param_index.review([rule.selector], matched)
            continue
        claim = Claim(rule, matched, matched - taken)
        param_index.review([rule.selector], claim.won)
        rivals = (
            [] if len(claim.won) == len(matched) else [c for c in claims if not c.won.isdisjoint(matched)]
        )
        if rivals and not claim.won:
            param_index.report_empty(on_empty, rule.place, *_why_shadowed(claim, rivals, param_index))
        else:
            # A specific rule before a general one is a deliberate exception. Any other overlap may be a mistake.
            crossing = [rival for rival in rivals if not rival.won <= matched and _conflict(rival.rule, rule)]
            if crossing:
                problems.report(spec.on_overlap, rule.place, *_why_overlapping(claim, crossing, param_index))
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
        (s.algorithm.name, s.options, r.lr_scale, r.schedule)
        for r, s in ((first, first.settings), (second, second.settings))
    ]
    return effects[0] != effects[1]


def _why_shadowed(claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> tuple[str, str]:
    cause = f"{claim.rule.selector} gets no parameter: all that it matches went to {_listed(rivals)}."
    params = param_index.inventory.params
    if all(len(params[at].names) > 1 for at in claim.matched):
        return (
            cause,
            f"{' and '.join(params[min(claim.matched)].names)} are tied: one parameter, in one group.",
        )
    return cause, "The first match wins, so put the more specific rule first."


def _why_overlapping(claim: Claim, rivals: Sequence[Claim], param_index: ParamIndex) -> tuple[str, str]:
    shared = set().union(*(rival.won & claim.matched for rival in rivals))
    # The shortest names are the easiest to recognise, and the likeliest to stand outside the layers.
    names = sorted(param_index.names(shared), key=len)
    return (
        f"{claim.rule.selector} crosses {_listed(rivals)}, with other settings. "
        f"The earlier rule wins what they share: {some(names)}.",
        "If that is meant, set allow_overlap: true on either rule.",
    )


def _listed(claims: Sequence[Claim]) -> str:
    return some([f"{claim.rule.place.path} ({claim.rule.selector})" for claim in claims])
