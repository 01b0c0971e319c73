"""Notice a model, a wrapper or a state that keeps the optimizer from training what the plan says."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._checkpoint.schedulers import realign_schedulers
from optfactory._model.inventory import named_parameters
from optfactory._problems import printable, some, warn
from optfactory._step.control import Control, Step
from optfactory._step.ddp import check_ddp
from optfactory._step.deepspeed import check_deepspeed
from optfactory._step.fsdp1 import check_fsdp1
from optfactory._step.run import Run
from optfactory._step.statistics import hold_statistics
from optfactory._torch_private import refresh_fsdp2
from optfactory.optim._batch import PLAIN
from optfactory.optim._groups import entries, is_named
from optfactory.optim._moments import CODES, coded_keys, finite_unless_marked
from optfactory.optim._shards import local_values

# These checks walk the model or read the state, so they run on the first steps of a stage and seldom after.
_FIRST_STEPS = 5
_INTERVAL = 100


class ModelAudit(Control):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._most_trainable = -1
        self._is_first_look = True

    def is_due(self) -> bool:
        steps = self.run.steps_on_these_flags
        return steps < _FIRST_STEPS or steps % _INTERVAL == 0

    def before(self, step: Step) -> None:
        run, optimizer, steps = self.run, step.optimizer, self.run.steps_on_these_flags
        if self._is_first_look:
            check_deepspeed(optimizer, run)
            check_fsdp1(optimizer, run)
            # DeepSpeed's ZeRO shows a step only one of the groups.
            if not run.is_new and len(optimizer.param_groups) >= len(run.planned_options):
                realign_schedulers(optimizer)
            self._is_first_look = False
        if steps == 0:
            run.refresh_names(optimizer)
        if run.stages and not all(map(is_named, optimizer.param_groups)):
            raise RuntimeError(
                "Stages go by name, and the groups no longer hold one parameter for each of their param_names. "
                "FSDP1 needs use_orig_params=True."
            )
        trainable = sum(param.requires_grad for _, param, _ in entries(optimizer))
        has_new_flags = steps == 0 and (run.stages or run.changes_flags)
        if has_new_flags or (steps > 0 and trainable > self._most_trainable):
            check_ddp(optimizer, run)
        self._most_trainable = max(trainable, self._most_trainable)
        if run.model is not None:
            self._check_parameters(optimizer, run.model)
            if run.holds_statistics and steps == 0:
                self._check_norms(optimizer, run.model)
        if steps >= _FIRST_STEPS - 1 and "moments" not in run.warned_of:
            self._check_moments(optimizer)

    def _check_parameters(self, optimizer: Optimizer, model: nn.Module) -> None:
        live = set(model.parameters())
        held = {param for group in optimizer.param_groups for param in group["params"]}
        strays = {param for param in live - held if param.requires_grad}
        gone = {n: p for n, p, _ in entries(optimizer) if p not in live and self.run.is_trained(n, p)}
        if not strays and not gone:
            return
        names = named_parameters(model)
        strays -= {param for name, param in names.items() if name in self.run.elsewhere}
        replaced = [name for name in gone if name in names]
        # Stand-ins that do get gradients, such as master weights or a gathered unit's shards, are fine.
        if any(gone[name].grad is not None for name in replaced):
            return
        if replaced:
            refresh_fsdp2(model)  # A unit that is still gathered shows copies in place of its shards.
            live = set(model.parameters())
            replaced = [name for name in replaced if gone[name] not in live]
            strays &= live
        if replaced:
            raise RuntimeError(
                f"The optimizer holds tensors that the model no longer uses, so it would not train {some(replaced)}. "
                "Build it after whatever replaces parameters: fully_shard, to_empty, resize_token_embeddings, "
                "or load_state_dict with assign=True. After a forward pass under FSDP2, call model.reshard() first."
            )
        if strays and not held.isdisjoint(live):
            self.run.warn_once(
                "strays",
                f"These parameters require a gradient but are in no group, so they will not train: "
                f"{some([name for name, param in names.items() if param in strays])}. "
                "They were added or unfrozen after the optimizer was built.",
            )

    def _check_norms(self, optimizer: Optimizer, model: nn.Module) -> None:
        if new := hold_statistics(model, {entry.param for entry in entries(optimizer)}, is_wanted=True):
            warn(
                f"freeze_norm_stats: {some(new)} were replaced after the build, and are held only from now on. "
                "Build the optimizer after convert_sync_batchnorm."
            )

    @torch.no_grad()
    def _check_moments(self, optimizer: Optimizer) -> None:
        """A sum is the cheapest pass that shows a NaN or an infinity, and each device is waited for once."""
        by_device = defaultdict(list)
        for name, param, _ in entries(optimizer):
            state = optimizer.state.get(param, {})
            for key, moment in state.items():
                if _is_moment(moment, param):
                    by_device[moment.device].append((name, param, key, local_values(moment)))
            for key in coded_keys(state):
                mark = finite_unless_marked(local_values(state[key + CODES]))
                by_device[mark.device].append((name, param, key, mark))
        spoilt: dict[str, str] = {}
        for moments in by_device.values():
            are_finite = torch.stack([moment.sum().isfinite() for *_, moment in moments]).tolist()
            for (name, param, key, moment), is_finite in zip(moments, are_finite, strict=True):
                if not is_finite and not moment.isfinite().all() and local_values(param).isfinite().all():
                    spoilt.setdefault(name, printable(str(key)))
        if spoilt:
            self.run.warn_once(
                "moments",
                f"The optimizer's {next(iter(spoilt.values()))} is not finite for {some(spoilt)}, though the weights "
                "still are. One batch with a NaN or an infinite gradient does that, and those weights then never "
                "learn again. Resume from an earlier checkpoint or call optimizer.state.clear(), and skip steps "
                "whose gradients are not finite.",
            )


def _is_moment(value: object, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != param.shape or value.is_meta:
        return False
    return (
        type(local_values(value)) in PLAIN
        and value.layout is torch.strided
        and value.is_floating_point()
        and value.itemsize > 1
    )
