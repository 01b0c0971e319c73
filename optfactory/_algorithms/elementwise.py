"""Whether an algorithm still does its work on flat partitions, which know no tensor's shape or bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._torch_private import step_without_hooks
from optfactory.optim import DecoupledAdaLRLion, DecoupledClipLion

_SHAPES = ((6, 4), (3, 8))
_STEPS = 4
# They act on a tensor's norm only when that is an outlier, which a short trial would not show.
_WATCH_NORMS = (DecoupledAdaLRLion, DecoupledClipLion)


def is_elementwise(factory: OptimizerFactory, options: Mapping[str, Any]) -> bool:
    """Whether two matrices move as they do when joined, cut elsewhere and given to two optimizers.

    A class that cannot take the trial on the matrices, such as one that needs a GPU, passes.
    """
    if issubclass(factory.cls, _WATCH_NORMS):
        return False
    generator = torch.Generator().manual_seed(0)
    sizes = [rows * columns for rows, columns in _SHAPES]
    # The first row is the weights, and the others are gradients. The tensors differ in scale.
    values = torch.randn(1 + _STEPS, sum(sizes), generator=generator, dtype=torch.float32, device="cpu")
    values[:, : sizes[0]] *= 8
    matrices = [part.reshape(-1, *shape) for part, shape in zip(values.split(sizes, 1), _SHAPES, strict=True)]
    try:
        expected = _distances(factory, options, matrices)
    except Exception:
        return True
    try:
        found = torch.cat([_distances(factory, options, [part]) for part in values.tensor_split([16], 1)])
    except Exception:
        return False
    # A small rate moves a weight by only a few units in its last place.
    slack = 1e-3 * expected.abs().max() + 4 * torch.finfo(torch.float32).eps * values[0].abs()
    return not ((found - expected).abs() > slack).any()


def _distances(factory: OptimizerFactory, options: Mapping[str, Any], series: Sequence[Tensor]) -> Tensor:
    params = [tensors[0].clone().requires_grad_() for tensors in series]
    optimizer = factory.scratch(*((options, param) for param in params))
    with factory._without_trace():
        getattr(optimizer, "train", lambda: None)()
        for group in optimizer.param_groups:
            if group.get("lr") is not None and group["lr"] < 1e-2:
                group["lr"] = 1e-2  # So that the differences stand out from rounding.
        for step in range(1, 1 + _STEPS):
            for param, tensors in zip(params, series, strict=True):
                param.grad = tensors[step].clone()
            step_without_hooks(factory.cls)(optimizer)
    return torch.cat([(p.detach() - tensors[0]).flatten() for p, tensors in zip(params, series, strict=True)])
