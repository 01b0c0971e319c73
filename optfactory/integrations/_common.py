"""What the adapters share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from optfactory._api import Config, block_of, build_block
from optfactory._model.inventory import named_parameters
from optfactory._plan.timeline import Timeline
from optfactory._problems import Problems, warn
from optfactory._spec.durations import RunLength
from optfactory._spec.timing import LengthSource
from optfactory._step.api import step_stats
from optfactory._step.driver import driven

UNKNOWN_YET = LengthSource(RunLength, is_trainer=True, is_provisional=True)

# For each model, the flags that its stages or rows switch, as they were before the build. They go by name: FSDP2
# replaces the parameters after the build, and a reference would keep the unsharded ones in memory.
_own_flags: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


def build_afresh(
    model: nn.Module, cfg: Config, length: LengthSource, adapt: Callable[[Timeline], Timeline]
) -> Optimizer:
    """Build as if for the first time, since trainers build again for each fit.

    Otherwise what the last fit's stage left frozen would pass for the model's own choice, and never train.
    """
    params, earlier = named_parameters(model), _own_flags.get(model, {})
    found = {name: param.requires_grad for name, param in params.items()}
    _set_flags(params, earlier)
    try:
        problems = Problems()
        optimizer, _ = build_block(model, block_of(cfg, None, None, problems), problems, length, adapt=adapt)
    except BaseException:
        _set_flags(params, found)
        raise
    run, own = driven(optimizer)[1].run, found | earlier
    of_other_scopes = earlier.keys() & run.elsewhere
    _set_flags(params, {name: found[name] for name in of_other_scopes})
    thawed_for_rows = {
        name for rows in run.timeline.rows.values() for name in rows if not own.get(name, True)
    }
    _own_flags[model] = {name: own[name] for name in run.sometimes_frozen | thawed_for_rows | of_other_scopes}
    return optimizer


class NewStats:
    """Gives each of `step_stats`' measurements once. It leaves out `step`, since a logger has its own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._last = step_stats(optimizer)

    def take(self, optimizer: Optimizer) -> dict[str, float]:
        last, stats = self._last, step_stats(optimizer)
        self._last = stats
        if stats.get("step") != last.get("step"):
            return {key: value for key, value in stats.items() if key != "step"}
        return {
            key: value for key, value in stats.items() if value != last.get(key) and key == "skipped_steps"
        }


def check_in_step(optimizer: Optimizer, trainers_steps: int) -> None:
    """A schedule goes by the optimizer's own count, which a trainer may have lost or kept too long."""
    run = driven(optimizer)[1].run
    # A trainer also counts the steps that GradScaler skips, so it may be a little ahead.
    if run.is_scheduled and (
        run.steps > trainers_steps or (trainers_steps and not run.steps + run.skipped_steps)
    ):
        warn(
            f"The trainer starts at step {trainers_steps:,}, but the optimizer has taken {run.steps:,}, and its "
            "schedule goes on from there. Resume from a checkpoint with the optimizer's state, or make a new trainer."
        )


def is_ours(optimizer: object) -> bool:
    """Whether optfactory built this optimizer, or the one that it wraps."""
    try:
        driven(optimizer)
    except TypeError:
        return False
    return True


def switches_parameters(optimizer: Optimizer) -> bool:
    """Whether the stages differ in what they train, so that DDP needs `find_unused_parameters`."""
    return bool(driven(optimizer)[1].run.sometimes_frozen)


def _set_flags(params: Mapping[str, nn.Parameter], flags: Mapping[str, bool]) -> None:
    for name in flags.keys() & params.keys():
        params[name].requires_grad = flags[name]
