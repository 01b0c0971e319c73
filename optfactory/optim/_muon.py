"""Muon (Jordan et al., 2024): momentum, orthogonalized matrix by matrix, with decoupled weight decay."""

from __future__ import annotations

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from optfactory._model.layouts import Layout, has_experts, has_parts, output_dim, shape_fault
from optfactory._runtime.discovery import DdpFinder
from optfactory._runtime.engines import FSDP1_SHARDS
from optfactory._runtime.needs import NEEDS, refuse_unmet
from optfactory._runtime.ranks import is_distributed, is_dtensor, is_flat_shard
from optfactory.optim import _kernels
from optfactory.optim._arithmetic import Coefficients, Formula
from optfactory.optim._base import Update
from optfactory.optim._batch import Batch
from optfactory.optim._elementwise import ElementwiseOptimizer, Phase, descent
from optfactory.optim._groups import is_named
from optfactory.optim._matrices import Treatment, batch_elements
from optfactory.optim._metrics import Metrics
from optfactory.optim._newton_schulz import Iteration
from optfactory.optim._options import (
    COMMON,
    FLAG,
    POSITIVE,
    PROPER_FRACTION,
    Allowed,
    Backend,
    Group,
    Rounding,
    StateDtype,
    number,
    one_of,
)
from optfactory.optim._owners import Axis, Cut, Piece, mesh_axes, orthogonalize_on_owners
from optfactory.optim._sgdw import HEAVY_BALL, NESTEROV, SGD

AdjustLr = Literal["match_rms_adamw", "original"]
Replicas = Literal["auto", "all", "none"]

PARAM_LAYOUTS = "param_layouts"
"""The group's key for the layouts read from the model, by parameter name, where the shape does not imply them.
Where the parts of `split` alternate, an entry is a pair: the layout, and how often they do.
The value is JSON text, since checkpoint tools split a mapping's keys at their dots."""

_SIZE = number("a whole number above 0", lambda value: value > 0, int)
_FINITE = number("a finite number", math.isfinite)


def _is_list_of(each: Allowed, value: object) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(map(each.holds, value))


class _Weight(NamedTuple):
    """How one parameter is orthogonalized in this step."""

    param: Tensor
    has_experts: bool
    treatment: Treatment
    cost: int
    """Of one expert, if it has them."""
    axes: tuple[Axis, ...] = ()
    cuts: tuple[Cut, ...] = ()

    def pieces(self, local: Tensor) -> list[Piece]:
        tensors = local.unbind() if self.has_experts else [local]
        return [Piece(tensor, self.treatment, self.cost, self.cuts) for tensor in tensors]


class DecoupledMuon(ElementwiseOptimizer):
    """Muon for matrices, fused experts and convolutions, whose weight decay follows only the schedule.

    In a config it is `decoupled_muon`. The arguments up to `adjust_lr_fn` are those of `torch.optim.Muon`.

    Args:
        params: Parameters, or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        weight_decay: Each step multiplies a weight by `1 - weight_decay * lr / initial_lr`.
        momentum: The decay rate of the momentum buffer.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        eps: Keeps the division by a matrix's norm finite.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: How a matrix's shape scales its learning rate. With `"match_rms_adamw"`, Muon can share
            AdamW's rate. `"original"` and None give torch's default.
        split: Cut each weight along its outputs into separate matrices: a number of equal parts, or a list of
            sizes. The parts are consecutive, unless `build_optimizer` finds that they alternate by head.
        layout: The order of a weight's dimensions: `"out_in"`, `"in_out"`, `"experts_out_in"` or
            `"experts_in_out"`. `build_optimizer` reads it from the model. Otherwise a 3-D weight needs it.
        replicas: Which ranks hold the same weights and gradients, and so share the work: `"auto"` for those
            that DDP or a device mesh names, `"all"` or `"none"`.
        maximize: Ascend instead of descend.
        state_dtype: The dtype of the moments: `"float32"`, `"bfloat16"`, `"int8"`, or None for the parameter's.
        rounding: How a result is stored as bfloat16: `"stochastic"` or `"nearest"`.
        backend: `"fused"` for the kernel, `"reference"` for plain torch, or `"auto"` for the kernel where it can run.

    Raises:
        ValueError: An argument is out of range, here or in a group.

    Example:
        >>> import torch
        >>> from optfactory.optim import DecoupledMuon
        >>> weight = torch.nn.Parameter(torch.ones(12, 4))
        >>> optimizer = DecoupledMuon([weight], lr=0.1, split=3)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _allowed: ClassVar[Mapping[str, Allowed]] = {
        **COMMON,
        "momentum": PROPER_FRACTION,
        "nesterov": FLAG,
        "ns_coefficients": Allowed("three numbers", lambda v: _is_list_of(_FINITE, v) and len(v) == 3),
        "eps": POSITIVE,
        "ns_steps": number("a whole number from 1 to 99", lambda value: 1 <= value < 100, int),
        "adjust_lr_fn": one_of(*get_args(AdjustLr), None),
        "split": Allowed(
            "a number of equal parts, or a list of sizes, each a whole number above 0",
            lambda value: value is None or _SIZE.holds(value) or _is_list_of(_SIZE, value),
        ),
        "layout": one_of(None, *get_args(Layout)),
        "replicas": one_of(*get_args(Replicas)),
    }

    _is_elementwise = False
    _ddp: DdpFinder | None = None
    _last_step: Mapping[int, _Weight] = {}
    """Keyed by `id(param)`, since `report_per_parameter_metrics` may get a parameter without its name."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: AdjustLr | None = "match_rms_adamw",
        *,
        split: int | Sequence[int] | None = None,
        layout: Layout | None = None,
        replicas: Replicas = "auto",
        maximize: bool = False,
        state_dtype: StateDtype | None = None,
        rounding: Rounding = "stochastic",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            params,
            backend,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            split=split,
            layout=layout,
            replicas=replicas,
            maximize=maximize,
            state_dtype=state_dtype,
            rounding=rounding,
        )

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load, but keep the current `param_layouts`: they describe the live model, under its parameter names."""
        layouts = [group.get(PARAM_LAYOUTS) for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, text in zip(self.param_groups, layouts, strict=True):
            if text is not None:
                group[PARAM_LAYOUTS] = text

    # The step. The momentum update before orthogonalizing and the weight update after it use SGD's kernels.

    def _formula(self, group: Group) -> Formula:
        return NESTEROV if group["nesterov"] else HEAVY_BALL

    def _coefficients(self, group: Group, phase: Phase) -> Coefficients:
        """These make SGD's formula average the gradients, and write its direction where the weight would go."""
        return 0.0, -1.0, descent(group) * (1 - group["momentum"]), group["momentum"], 1.0

    @classmethod
    def _temporaries(cls, shapes: Sequence[Sequence[int]]) -> int:
        """In bfloat16: a round's directions, and for one batch of equal matrices two copies and four Gram matrices."""
        at_once, batches = batch_elements(torch.device("cuda")), [0]
        for shape, count in Counter(map(tuple, shapes)).items():
            if size := math.prod(shape):
                experts, rows = shape[:2] if len(shape) == 3 else (1, shape[0])
                size //= experts
                matrices = min(count * experts, max(at_once // size, 1))
                batches.append(matrices * (2 * size + 4 * min(rows, size // rows) ** 2))
        sizes = [math.prod(shape) for shape in shapes]
        return 2 * (min(sum(sizes), max([2 * at_once, *sizes])) + max(batches))

    def _checked_update(self) -> Update:
        weights = [weight for group in self.param_groups for weight in self._weights(group)]
        return functools.partial(self._take_rounds, weights, self._checked_batches())

    def _take_rounds(self, weights: list[_Weight], batches: list[Batch]) -> None:
        self._count_step(batches)
        rounds = list(_rounds(weights))
        round_of = {id(weight.param): at for at, members in enumerate(rounds) for weight in members}
        parts = defaultdict(list)
        for batch in batches:
            for at, part in batch.split(round_of[id(param)] for param in batch.params):
                parts[at].append(part)
        for at, members in enumerate(rounds):
            self._take_round(members, parts[at])
        self._last_step = {id(weight.param): weight for weight in weights}

    def _take_round(self, weights: list[_Weight], batches: list[Batch]) -> None:
        dtype = _direction_dtype(weights[0].param)
        directions: dict[int, Tensor] = {}
        before: list[tuple[Batch, Coefficients]] = []
        after: list[tuple[Batch, Coefficients]] = []
        for batch in batches:
            (grads, values, *moments), key = batch.columns, batch.key
            column = [torch.zeros_like(value, dtype=dtype) for value in values]
            directions.update(zip(map(id, batch.params), column, strict=True))
            grad_dtype, value_dtype, *moment_dtypes = key.dtypes
            first = key._replace(
                dtypes=(grad_dtype, dtype, *moment_dtypes),
                stochastic=key.stochastic and torch.bfloat16 in moment_dtypes,
            )
            last = key._replace(
                formula=SGD,
                dtypes=(dtype, value_dtype),
                stochastic=key.stochastic and value_dtype == torch.bfloat16,
            )
            averaging = replace(
                batch,
                key=first,
                columns=[grads, column, *moments],
                memory=None,
            )
            before.append((averaging, self._coefficients(batch.group, 0)))
            moving = replace(
                batch, key=last, columns=[column, values], scales=[], memory=None, grad_factor=None
            )
            after += [(part, (*self._keep_and_lr(part.group), 1.0)) for part in self._by_rows(moving)]
        _kernels.update(self.backend, before)
        pieces = [piece for weight in weights for piece in weight.pieces(directions[id(weight.param)])]
        _orthogonalize(pieces, weights[0].axes)
        _kernels.update(self.backend, after)

    def _weights(self, group: Group) -> Iterator[_Weight]:
        """The group's parameters that this step updates. Raises for one that Muon cannot take, before any update."""
        names = group["param_names"] if is_named(group) else [""] * len(group["params"])
        from_model = _parsed(group.get(PARAM_LAYOUTS, "{}"))
        known: dict[object, tuple[bool, Treatment, int]] = {}
        has_ranks = is_distributed() and dist.get_world_size() > 1
        for name, param in zip(names, group["params"], strict=True):
            if param.requires_grad and is_flat_shard(param):  # Also where it has no gradient.
                refuse_unmet({name or "A parameter": NEEDS["an algorithm for matrices"]}, FSDP1_SHARDS)
            if not param.requires_grad or param.grad is None:
                continue
            layout, repeats = from_model.get(name, (None, 1))
            layout = group["layout"] or layout
            if (key := (param.shape, param.dtype, layout, repeats)) not in known:
                known[key] = _treatment_of(name or "A parameter", param, layout, repeats, group)
            axes, cuts = self._axes(param, known[key][0], group["replicas"]) if has_ranks else ((), ())
            yield _Weight(param, *known[key], axes, cuts)

    def _axes(
        self, param: Tensor, has_experts: bool, replicas: Replicas
    ) -> tuple[tuple[Axis, ...], tuple[Cut, ...]]:
        if is_dtensor(param):
            return mesh_axes(param, has_experts, replicas != "none")
        if replicas == "none":
            return (), ()
        self._ddp = self._ddp or DdpFinder()
        ranks = dist.group.WORLD if replicas == "all" else self._ddp.ranks_of(param, self)
        return (() if ranks is None or ranks.size() == 1 else (Axis(ranks, is_sharded=False),)), ()

    # Composer's OptimizerMonitor.

    @torch.no_grad()
    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        """Add the norms of a parameter, its gradient, its moment and its last update.

        The update is orthogonalized again, so all the ranks that hold a shard of `param` must make this call.
        """
        group, state, weight = self._group_of(param), self.state.get(param), self._last_step.get(id(param))
        if group is None or weight is None or not state or param.grad is None:
            return optimizer_metrics
        grad, value, moment = self._local_values(param, group, state)
        direction = (grad * descent(group)).lerp(moment, group["momentum"]) if group["nesterov"] else moment
        direction = direction.to(_direction_dtype(param), copy=True)
        _orthogonalize(weight.pieces(direction), [axis for axis in weight.axes if axis.is_sharded])
        keep, lr = self._keep_and_lr(group)
        update = lr * direction.to(value.dtype) + (1 - keep) * value
        for kind, tensor in {"grad": grad, "param": value, "update": update, "moment": moment}.items():
            optimizer_metrics[f"l2_norm/{kind}/{name}"] = torch.linalg.vector_norm(tensor)
        return optimizer_metrics


def _treatment_of(
    name: str, param: Tensor, layout: Layout | None, repeats: int, group: Group
) -> tuple[bool, Treatment, int]:
    if param.is_complex():
        raise ValueError(f"{name} is complex, which Muon does not take. Give it to another optimizer.")
    if layout is None and param.ndim == 3:
        raise ValueError(
            f"{name} has shape {tuple(param.shape)}, so it may be a convolution or a stack of experts. "
            "Give its group a layout, such as 'out_in' or 'experts_out_in'."
        )
    layout, split = layout or "out_in", group["split"] or 1
    if fault := shape_fault(param.shape, layout, split):
        raise ValueError(f"{name} {fault[0]}. {fault[1]}")
    experts = has_experts(layout)
    treatment = Treatment(
        output_dim(layout) - experts - has_parts(layout),
        split if isinstance(split, int) else tuple(split),
        Iteration(tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"]),
        group["adjust_lr_fn"] == "match_rms_adamw",
        is_stack=has_parts(layout),
    )
    # A checkpoint or a user may have changed the group's split since the build.
    sizes = treatment.sizes(param.shape[output_dim(layout)])
    if len(sizes) > 1 and not any(size % repeats for size in sizes):
        treatment = treatment._replace(repeats=repeats)
    return experts, treatment, treatment.cost(param.shape[1:] if experts else param.shape)


def _rounds(weights: list[_Weight]) -> Iterator[list[_Weight]]:
    """Weights that are orthogonalized together. The size of a round bounds the step's temporary memory.

    Ranks wait for each other in every round, so a round has matrices of similar cost, equally many per rank.
    """
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.axes, weight.param.device, _direction_dtype(weight.param)].append(weight)
    for (axes, device, _), members in alike.items():
        ranks = math.prod(axis.ranks.size() for axis in axes)
        enough = 2 * batch_elements(device) * ranks
        chosen, elements, matrices = [], 0, 0
        for weight in sorted(members, key=lambda weight: (-weight.cost, weight.param.shape)):
            chosen.append(weight)
            elements += weight.param.numel()
            matrices += weight.param.shape[0] if weight.has_experts else 1
            if elements >= enough and (matrices % ranks == 0 or matrices > 4 * ranks):
                yield chosen
                chosen, elements, matrices = [], 0, 0
        if chosen:
            yield chosen


def _orthogonalize(pieces: list[Piece], axes: Sequence[Axis]) -> None:
    if pieces:  # A step inside autocast must not change the precision of the products.
        with torch.autocast(pieces[0].tensor.device.type, enabled=False):
            orthogonalize_on_owners(pieces, axes)


def _direction_dtype(param: Tensor) -> torch.dtype:
    """The same on all ranks, even if their `product_dtype` differs."""
    return torch.float64 if param.dtype == torch.float64 else torch.bfloat16


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> Mapping[str, tuple[Layout, int]]:
    entries = json.loads(text).items()
    return {name: tuple(entry) if isinstance(entry, list) else (entry, 1) for name, entry in entries}
