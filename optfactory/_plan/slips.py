"""Warn of settings that are valid, but that nobody means."""

from __future__ import annotations

from collections.abc import Sequence, Set

from optfactory._plan.decisions import GroupDecision
from optfactory._problems import Problems
from optfactory._spec.spec import Spec

# The highest rates in use are those of a linear probe under SGD, at about 30.
_ABSURD_LR = 100


def check_rates(groups: Sequence[GroupDecision], problems: Problems) -> None:
    """A rate such as 2e5 has lost the minus of its exponent."""
    for group in groups:
        rate = group.settings.given.get("lr")
        if isinstance(rate, int | float) and rate >= _ABSURD_LR:
            digits, _, exponent = f"{rate:e}".partition("e+")
            meant = f"{float(digits):g}e-{int(exponent)}"
            problems.warn(
                group.settings.places["lr"],
                f"a rate of {rate:,.0f} would wreck the weights.",
                f"Did you mean {meant}?",
            )


def check_no_decay_rules(groups: Sequence[GroupDecision], trained: Set[int], problems: Problems) -> None:
    """The role `no_decay`, like a group of that name, only selects. It sets nothing."""
    for group in groups:
        decay = group.highest_decay
        if (
            not group.rule
            or not decay
            or "weight_decay" in group.rule.gives
            or trained.isdisjoint(group.members)
        ):
            continue
        for rule in group.rule.as_written:
            if not rule.gives and "no_decay" in (*rule.selector.role, rule.name):
                problems.warn(
                    rule.place,
                    f"this rule sets nothing, so what it selects keeps a weight_decay of {decay:g}.",
                    "Add weight_decay: 0.",
                )


def check_state_dtype(
    spec: Spec, groups: Sequence[GroupDecision], trained: Set[int], problems: Problems
) -> None:
    """A rule with another algorithm inherits few arguments, and Muon's rule holds most of a model."""
    wanted = spec.settings and spec.settings.given.get("state_dtype")
    for group in groups if wanted else ():
        algorithm, is_set = group.settings.algorithm, "state_dtype" in group.settings.given
        if "state_dtype" in algorithm.arguments and not is_set and not trained.isdisjoint(group.members):
            problems.warn(
                group.place,
                f"{algorithm.name} does not inherit state_dtype: {wanted} from the block.",
                "Set it in this rule too, or write state_dtype: null here to keep the default.",
            )
