"""Check the finished parameter groups: rules that train nothing, too much weight decay, what an optimizer refuses."""

from __future__ import annotations

from collections.abc import Sequence, Set

from optfactory._plan.decisions import GroupDecision
from optfactory._plan.rules import Claim
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Problems, some
from optfactory._spec.spec import EXTRA_PREFIX, Spec

HIGH_DECAY = 1e-3
_NEGLIGIBLE_LR = 1e-6


def check_frozen_rules(spec: Spec, claims: Sequence[Claim], trained: Set[int], problems: Problems) -> None:
    """A rule that only switches decay off has its way: a frozen parameter does not decay."""
    is_used: dict[int, bool] = {}
    for claim in (claim for claim in claims if claim.won):
        has_its_way = claim.rule.lr_scale == 0 or not claim.won.isdisjoint(trained)
        for rule in claim.rule.as_written:
            is_used[id(rule)] = is_used.get(id(rule), False) or has_its_way
    for rule in spec.rules:
        values = {setting: given.value for setting, given in rule.gives.items()}
        if not is_used.get(id(rule), True) and values != {"weight_decay": 0}:
            fate = "so its group is left out" if spec.drop_frozen else "so its settings have no effect"
            problems.warn(rule.place, f"all the parameters of {rule.selector} are frozen, {fate}.")


def check_decay(spec: Spec, groups: Sequence[GroupDecision], trained: Set[int], problems: Problems) -> None:
    top_lr = spec.settings.options.get("lr") if spec.settings else None
    warned = set()
    for group in groups:
        settings, decay = group.settings, group.highest_decay
        if settings.decay != "decoupled" or not decay or trained.isdisjoint(group.members):
            continue
        rate = settings.options["lr"]
        shrinks = (
            f"each step multiplies the weights by {1 - decay:.10g}, "
            f"which leaves {max(1 - decay, 0) ** 1000:.3g} of them after 1,000 steps."
        )
        is_lr_negligible = rate == 0 or (top_lr and rate < top_lr * _NEGLIGIBLE_LR)
        if is_lr_negligible and group.scale >= _NEGLIGIBLE_LR:
            place = settings.places.get("lr", spec.place)
            cause = f"lr is {rate:g}, but weight_decay {decay:g} keeps running at full strength: {shrinks}"
            hint = "To hold weights still, use lr_scale or disable_grad, or set weight_decay: 0."
        elif decay >= HIGH_DECAY:
            place = settings.places.get("weight_decay", group.place)
            cause = f"{settings.algorithm.name} does not multiply weight_decay {decay:g} by lr: {shrinks}"
            hint = f"A value meant for torch's AdamW would be {decay * group.options['lr']:.3g} here."
        else:
            continue
        if place not in warned:
            warned.add(place)
            problems.warn(place, cause, hint)


def check_shapes(
    spec: Spec, groups: Sequence[GroupDecision], param_index: ParamIndex, problems: Problems
) -> None:
    """Check that each optimizer accepts its groups. For example, Muon needs matrices, and L-BFGS a single group."""
    has_extra = any(setting.startswith(EXTRA_PREFIX) for rule in spec.rules for setting in rule.gives)
    ndims = param_index.inventory.ndims()
    for group in groups:
        algorithm, given = group.settings.algorithm, group.settings.given
        if algorithm.is_one_vector and (len(groups) > 1 or spec.stages):
            problems.error(
                spec.place,
                f"{algorithm.name} moves all its parameters as one vector, "
                "so it takes only one group, and no stages.",
            )
        elif algorithm.needs_closure and any(other.settings.algorithm is not algorithm for other in groups):
            problems.error(
                group.place,
                f"{algorithm.name} evaluates the loss itself, so it cannot be mixed with another.",
            )
        if not group.rule and has_extra and not algorithm.accepts(given, {}):
            problems.error(
                spec.place,
                f"{algorithm.name} needs a key under extra in every group, and no rule selects "
                f"{some(param_index.names(group.members), 2)}.",
                "Add a last rule for the rest, such as {param_str_match: ., extra: {...}}.",
            )
            continue
        for ndim in sorted({ndims[at] for at in group.members} - {2}):
            if algorithm.accepts(given, group.settings.extra, ndim):
                continue
            names = param_index.names(at for at in group.members if ndims[at] == ndim)
            problems.error(
                group.place,
                f"{algorithm.name} does not take {ndim}-dimensional parameters such as {some(names, 2)}.",
                f"Give it a rule such as {{role: matrix, ndim: 2, optimizer: {algorithm.name}}},",
                "under another optimizer for the rest. If those are frozen, drop_frozen: true leaves them out.",
            )
            break


def check_one_rate(groups: Sequence[GroupDecision], problems: Problems) -> None:
    """Some optimizers, such as Prodigy, estimate one learning rate, and refuse groups whose `lr` differs."""

    def rate_of(group: GroupDecision) -> object:
        return group.options["lr"], group.rule and group.rule.schedule

    for algorithm in dict.fromkeys(group.settings.algorithm for group in groups):
        own = [group for group in groups if group.settings.algorithm is algorithm and group.options.get("lr")]
        others = [group for group in own if rate_of(group) != rate_of(own[0])]
        if others and not own[0].settings.traits.takes_several_rates:
            problems.error(
                others[0].place,
                f"{algorithm.name} takes one rate for all its parameters, but {own[0].name} and "
                f"{others[0].name} have different ones.",
                "Leave out the scale or schedule, or give those parameters another optimizer in a rule.",
            )
