"""Notice a scheduler or a callback that undoes the plan's rates, or makes decoupled decay run away."""

from __future__ import annotations

import math
from functools import partial

from torch.optim import Optimizer

from optfactory._plan.checks import HIGH_DECAY
from optfactory._problems import printable, some
from optfactory._step.control import Control, Step
from optfactory._step.run import Run
from optfactory.optim._options import Group

_FIRST_STEPS = 5
_INTERVAL = 25
_TOLERATED_SPREAD = 1.2


class RateAudit(Control):
    """Compares each group's rate with its planned one. A schedule gives all groups the same factor."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last_spread = math.nan
        self._were_alike = False

    def is_due(self) -> bool:
        steps = self.run.steps_on_these_flags
        return not self.run.is_scheduled and (
            steps < _FIRST_STEPS or steps % _INTERVAL == 0 or self._were_alike
        )

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return
        planned = [group for group in step.optimizer.param_groups if group.get("name") in self.run.rates]
        # A group that stays at a rate of 0, as it does under most schedulers, would hide the others.
        groups = [g for g in planned if g["lr"] is not None and (self.run.rates[g["name"]] or g["lr"])]
        step.when_done.append(
            partial(self._notice_own_rates, [(group, float(group["lr"])) for group in groups])
        )
        self._check_wipe(groups)
        self._check_ratios(
            [group for group in groups if any(param.requires_grad for param in group["params"])]
        )
        self._check_decay(groups)

    def _notice_own_rates(self, before: list[tuple[Group, float]]) -> None:
        """Some classes set a group's rate themselves."""
        for group in (group for group, rate in before if float(group["lr"]) != rate):
            self.run.rates.pop(group["name"], None)

    def _check_wipe(self, groups: list[Group]) -> None:
        rates = {float(group["lr"]) for group in groups}
        are_alike = (
            len(rates) == 1 and rates != {0.0} and len({self.run.rates[g["name"]] for g in groups}) > 1
        )
        # Rates may meet for one step, at the foot of a cycle. Only OneCycleLR shows at once that they will stay so.
        peaks = {group.get("max_lr") for group in groups}
        if are_alike and (self._were_alike or (len(peaks) == 1 and peaks != {None})):
            planned = some([f"{name} {rate:g}" for name, rate in self.run.rates.items()])
            self.run.warn_once(
                "rates",
                f"All groups now have lr {rates.pop():g}, but the config gives them different rates ({planned}). "
                "A scheduler has wiped those out. OneCycleLR and CyclicLR need one rate a group, as in "
                "max_lr=[group['lr'] for group in optimizer.param_groups].",
            )
        self._were_alike = are_alike and "rates" not in self.run.warned_of

    def _check_ratios(self, groups: list[Group]) -> None:
        def factor(group: Group) -> float:
            planned = self.run.rates[group["name"]]
            return float(group["lr"]) / planned if planned else math.inf

        # A group that the plan all but holds still is too slow for some schedulers to touch.
        fastest = max(self.run.rates.values(), default=0)
        groups = [g for g in groups if max(float(g["lr"]), self.run.rates[g["name"]]) >= fastest * 1e-6]
        if not groups or not any(map(factor, groups)):
            return
        low, high = min(groups, key=factor), max(groups, key=factor)
        spread = factor(high) / factor(low) if factor(low) else math.inf
        # A warm-up from one absolute rate starts with the ratios off, and mends them as it goes.
        is_lasting, self._last_spread = spread >= self._last_spread * (1 - 1e-9), spread
        if spread > _TOLERATED_SPREAD and is_lasting and not self._were_alike:
            now = (
                f"{printable(g['name'])} ({some(g.get('param_names', ()), 1)}) has lr {float(g['lr']):.3g} where the "
                f"config gives {self.run.rates[g['name']]:.3g}"
                for g in (high, low)
            )
            self.run.warn_once(
                "rates",
                f"The ratios between the groups' rates are lost: {', and '.join(now)}. A scheduler's absolute floor "
                "(eta_min, min_lr) does that, and so does a callback that rewrites one group, such as Lightning's "
                "BackboneFinetuning. Use a scheduler that multiplies each group's rate, such as LambdaLR.",
            )

    def _check_decay(self, groups: list[Group]) -> None:
        for group in groups:
            if not _presets_initial_rate(self.run, group) or not group.get("initial_lr"):
                continue
            peak = group.get("max_lr") or max(float(group["lr"]), self.run.rates[group["name"]])
            factor, decay = float(peak / group["initial_lr"]), group.get("weight_decay", 0)
            if not decay < HIGH_DECAY <= decay * factor or factor < 2:
                continue
            if group.get("max_lr"):
                cause = f"OneCycleLR has set initial_lr to max_lr / {factor:g}"
                advice = f"Divide weight_decay by {factor:g} to undo that."
            else:
                cause = f"initial_lr is {float(group['initial_lr']):g}, far below the rate of {peak:g}"
                advice = (
                    "Lightning's lr_find sets it so: search with weight_decay: 0. Else set lr to the peak."
                )
            self.run.warn_once(
                "decay",
                f"{cause}, and decoupled decay follows lr / initial_lr. So at the peak each step multiplies the "
                f"weights of {printable(group['name'])} by {1 - decay * factor:.6g}. {advice}",
            )


def check_initial_rates(run: Run, optimizer: Optimizer) -> None:
    """Called while a scheduler is being made. It starts from `initial_lr`, which decoupled optimizers preset."""
    groups = [
        group
        for group in optimizer.param_groups
        if _presets_initial_rate(run, group) and "max_lr" not in group
    ]
    changed = [g for g in groups if not math.isclose(g["lr"], g.get("initial_lr", g["lr"]), rel_tol=1e-6)]
    if changed and run.is_new and not run.is_scheduled:
        rates = some(
            [
                f"{g['name']} has lr {float(g['lr']):g} and initial_lr {float(g['initial_lr']):g}"
                for g in changed
            ],
            2,
        )
        run.warn_once(
            "initial_lr",
            f"The scheduler will start from initial_lr, not from lr: {rates}. Decoupled optimizers set initial_lr "
            "when they are built, so a later change of lr is lost, and so is CyclicLR's base_lr for its first step. "
            "Give the rate in the config, or set group['initial_lr'] too before making the scheduler.",
        )


def _presets_initial_rate(run: Run, group: Group) -> bool:
    """Only the optimizers that decay by `lr / initial_lr` have that key before a scheduler is made."""
    return "initial_lr" in run.planned_options.get(group.get("name", ""), ())
