"""Notice a scheduler or a callback that undoes the plan's rates, or makes decoupled decay run away."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from torch.optim import Optimizer

from optfactory._audits.audit import Audit, Finding, View
from optfactory._plan.group_checks import HIGH_DECAY
from optfactory._problems import printable, some
from optfactory._runtime.discovery import calling_deepspeed_engine
from optfactory.optim._groups import group_labels
from optfactory.optim._options import Group

_TOLERATED_SPREAD = 1.2
# A warm-up may start a group this far above where the ratios would have it, as a fraction of the group's full rate.
_TOLERATED_HEAD_START = 0.02

_KEEP_RATIOS_IN_WARMUP = (
    "With timm's schedulers, pass warmup_lr_init=0 and count in updates (t_in_epochs=False, with step_update). Or "
    "drop the scheduler, and put schedule: {name: cosine, warmup: 5%} and total_steps in the config."
)

Rates = Mapping[str, float]


class RateAudit(Audit):
    """Compares each group's learning rate with its planned one. A scheduler gives all groups the same factor."""

    interval = 25

    def __init__(self) -> None:
        self._last_spread = math.nan
        self._uneven_start = ""
        """The warning for the last look's rates, should they turn out to have been the start of a warm-up."""
        self._were_alike = self._has_found_wipe = False
        self._before_update: dict[str, float] = {}
        self._set_by_the_class: set[str] = set()

    def is_due(self, age: int) -> bool:
        return super().is_due(age) or (self._were_alike and not self._has_found_wipe)

    def look(self, view: View) -> Iterator[Finding]:
        if view.setup.config_timeline.is_scheduled:
            return
        planned = {
            name: rate for name, rate in view.setup.base_rates.items() if name not in self._set_by_the_class
        }
        # A group that stays at a rate of 0, as it does under most schedulers, would hide the others.
        groups = [
            g
            for name, g in _with_rates(view.optimizer).items()
            if name in planned and (planned[name] or g["lr"])
        ]
        self._before_update = {group["name"]: float(group["lr"]) for group in groups}
        if view.age == 0:
            yield from _check_engines_scheduler(planned)
        yield from self._check_wipe(groups, planned)
        yield from self._check_ratios(
            [g for g in groups if any(p.requires_grad for p in g["params"])], planned
        )
        yield from _check_decay(view, groups, planned)

    def look_after_step(self, view: View) -> Iterator[Finding]:
        for name, group in _with_rates(view.optimizer).items():
            if name in self._before_update and float(group["lr"]) != self._before_update[name]:
                self._set_by_the_class.add(name)
        return iter(())

    def _check_wipe(self, groups: list[Group], planned: Rates) -> Iterator[Finding]:
        rates = {float(group["lr"]) for group in groups}
        are_alike = len(rates) == 1 and rates != {0.0} and len({planned[g["name"]] for g in groups}) > 1
        # Rates may meet for one step, at the foot of a cycle. Only OneCycleLR shows at once that they will stay so.
        peaks = {group.get("max_lr") for group in groups}
        if are_alike and (self._were_alike or (len(peaks) == 1 and peaks != {None})):
            self._has_found_wipe = True
            # A warm-up that counts epochs holds its first rate for all of the first one.
            warmup = f" A warm-up from one absolute rate does that too. {_KEEP_RATIOS_IN_WARMUP}"
            yield Finding(
                "rates",
                f"All groups now have lr {rates.pop():g}, but the config gives them different rates "
                f"({_listed(planned)}). A scheduler has wiped those out. OneCycleLR and CyclicLR need one rate a "
                "group, as in max_lr=[group['lr'] for group in optimizer.param_groups]."
                + (warmup if peaks == {None} else ""),
            )
        self._were_alike = are_alike

    def _check_ratios(self, groups: list[Group], planned: Rates) -> Iterator[Finding]:
        def factor(group: Group) -> float:
            return float(group["lr"]) / planned[group["name"]] if planned[group["name"]] else math.inf

        # A group that the plan all but holds still is too slow for some schedulers to touch.
        fastest = max(planned.values(), default=0)
        groups = [g for g in groups if max(float(g["lr"]), planned[g["name"]]) >= fastest * 1e-6]
        if not groups or not any(map(factor, groups)):
            return
        low, high = min(groups, key=factor), max(groups, key=factor)
        spread = factor(high) / factor(low) if factor(low) else math.inf
        # A warm-up from one absolute rate starts with the ratios off, and mends them as it goes.
        is_lasting, self._last_spread = spread >= self._last_spread * (1 - 1e-9), spread
        if self._uneven_start and not is_lasting:
            yield Finding("rates", self._uneven_start)
        self._uneven_start = _describe_uneven_start(high, low, planned)
        if spread > _TOLERATED_SPREAD and is_lasting and not self._were_alike:
            now = (
                f"{printable(g['name'])} ({some(g.get('param_names', ()), 1)}) has lr {float(g['lr']):.3g} where the "
                f"config gives {planned[g['name']]:.3g}"
                for g in (high, low)
            )
            yield Finding(
                "rates",
                f"The ratios between the groups' rates are lost: {', and '.join(now)}. A scheduler's absolute floor "
                "(eta_min, min_lr, timm's lr_min and warmup_lr_init) does that, and so does a callback that rewrites "
                "one group, such as Lightning's BackboneFinetuning. Use a scheduler that multiplies each group's rate, "
                "such as LambdaLR.",
            )


def _describe_uneven_start(ahead: Group, behind: Group, planned: Rates) -> str:
    """Nothing, unless the two groups' rates are as a warm-up from one absolute rate leaves them.

    The slower group is then further along towards its planned rate, though its rate is not the higher one.
    """
    rate, other_rate = float(ahead["lr"]), float(behind["lr"])
    full, other_full = planned[ahead["name"]], planned[behind["name"]]
    if not (0 < full < other_full and 0 < rate <= other_rate):
        return ""
    if math.isclose(rate, full) and rate != other_rate:  # Only the other group is being warmed up.
        return ""
    in_ratio = other_rate * full / other_full
    if rate <= in_ratio * _TOLERATED_SPREAD or rate - in_ratio <= full * _TOLERATED_HEAD_START:
        return ""
    return (
        f"The warm-up starts all groups from one absolute rate, so {printable(ahead['name'])} "
        f"({some(ahead.get('param_names', ()), 1)}) had lr {rate:.3g}. That is {round(rate / in_ratio, 1):g} "
        f"times what the config's ratio to {printable(behind['name'])} gives, and its full rate is {full:.3g}. "
        f"{_KEEP_RATIOS_IN_WARMUP} CyclicLR needs one base_lr a group."
    )


def _check_engines_scheduler(planned: Rates) -> Iterator[Finding]:
    engine = calling_deepspeed_engine()
    peaks = (
        getattr(engine.lr_scheduler, "max_lrs", ()) if engine is not None and engine.scheduler_name() else ()
    )
    if not all(math.isclose(peak, rate) for peak, rate in zip(peaks, planned.values(), strict=False)):
        yield Finding(
            "rates",
            f"The scheduler section of DeepSpeed's config takes the groups to the rates {peaks}, in place of those "
            f"in the optimizer's config ({_listed(planned)}). Use WarmupCosineLR, or pass an lr_scheduler that "
            "multiplies each group's rate, such as LambdaLR.",
        )


def _check_decay(view: View, groups: list[Group], planned: Rates) -> Iterator[Finding]:
    for group in groups:
        if not _presets_initial_rate(view, group) or not group.get("initial_lr"):
            continue
        peak = group.get("max_lr") or max(float(group["lr"]), planned[group["name"]])
        factor, decay = float(peak / group["initial_lr"]), group.get("weight_decay", 0)
        if not decay < HIGH_DECAY <= decay * factor or factor < 2:
            continue
        if group.get("max_lr"):
            cause = f"OneCycleLR has set initial_lr to max_lr / {factor:g}"
            advice = f"Divide weight_decay by {factor:g} to undo that."
        else:
            cause = f"initial_lr is {float(group['initial_lr']):g}, far below the rate of {peak:g}"
            advice = "Lightning's lr_find sets it so: search with weight_decay: 0. Else set lr to the peak."
        yield Finding(
            "decay",
            f"{cause}, and decoupled decay follows lr / initial_lr. So at the peak each step multiplies the "
            f"weights of {printable(group['name'])} by {1 - decay * factor:.6g}. {advice}",
        )


def check_initial_rates(view: View) -> Iterator[Finding]:
    """For a scheduler that is being made before the first step. It starts from `initial_lr`, and not from `lr`."""
    changed = [
        f"{g['name']} has lr {float(g['lr']):g} and initial_lr {float(g['initial_lr']):g}"
        for g in view.optimizer.param_groups
        if _presets_initial_rate(view, g)
        and "max_lr" not in g
        and not math.isclose(g["lr"], g.get("initial_lr", g["lr"]), rel_tol=1e-6)
    ]
    if changed and not view.setup.config_timeline.is_scheduled:
        yield Finding(
            "initial_lr",
            f"The scheduler will start from initial_lr, not from lr: {some(changed, 2)}. Decoupled optimizers set "
            "initial_lr when they are built, so a later change of lr is lost, and so is CyclicLR's base_lr for its "
            "first step. Give the rate in the config, or set group['initial_lr'] too before making the scheduler.",
        )


def _presets_initial_rate(view: View, group: Group) -> bool:
    """Only the optimizers that decay by `lr / initial_lr` have that key before a scheduler is made."""
    return "initial_lr" in view.setup.algorithms.planned(group)


def _with_rates(optimizer: Optimizer) -> dict[str, Group]:
    groups = optimizer.param_groups
    return {
        label: g
        for label, g in zip(group_labels(groups), groups, strict=True)
        if "name" in g and g.get("lr") is not None
    }


def _listed(rates: Rates) -> str:
    return some([f"{name} {rate:g}" for name, rate in rates.items()])
