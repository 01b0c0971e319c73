"""Each variant of each optimizer, and small tools to step them."""

from __future__ import annotations

from functools import partial

import pytest
import torch
from torch import nn

from optfactory import optim
from optfactory.optim._kernels import loading

CLASSES = {
    "decoupled_lionw": optim.DecoupledLionW,
    "lion": optim.Lion,
    "decoupled_adamw": optim.DecoupledAdamW,
    "decoupled_sgdw": optim.DecoupledSGDW,
    "adalr_lion": optim.DecoupledAdaLRLion,
    "clip_lion": optim.DecoupledClipLion,
}
VARIANTS = {
    "lionw": ("decoupled_lionw", {}),
    "lion": ("lion", {"betas": (0.3, 0.8)}),
    "adamw": ("decoupled_adamw", {}),
    "amsgrad": ("decoupled_adamw", {"amsgrad": True, "betas": (0.8, 0.5)}),
    "sgd": ("decoupled_sgdw", {}),
    "momentum": ("decoupled_sgdw", {"momentum": 0.9}),
    "dampened": ("decoupled_sgdw", {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": ("decoupled_sgdw", {"momentum": 0.9, "nesterov": True}),
    "adalr": ("adalr_lion", {}),
    "clip": ("clip_lion", {}),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
SHAPES = [(7, 5), (33,), ()]


def maker(variant, classes=CLASSES.__getitem__):
    name, options = VARIANTS[variant]
    return partial(classes(name), lr=0.01, weight_decay=5e-4, **options)


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def set_grads(params, step, scale=1.0):
    """New gradient tensors that depend only on `step` and the shapes."""
    generator = torch.Generator().manual_seed(step + 1)
    for param in params:
        param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator) * scale)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps):
    """Take the given steps, and return the parameters."""
    for step in steps:
        set_grads(params_of(optimizer), step)
        optimizer.step()
    return params_of(optimizer)


def copies(params):
    return [nn.Parameter(param.detach().clone()) for param in params]


def forget_kernels(monkeypatch):
    """For this test, every kernel is in its first use."""
    monkeypatch.setattr(loading, "_kernels", {})
    monkeypatch.setattr(loading, "_failures", {})


assert_same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
