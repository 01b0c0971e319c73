"""Models on the second device, and what their steps cost."""

import torch
from torch import nn

from optfactory import build_optimizer
from tests.device.backend import counted

GPU = "fake:0"
OURS = {"name": "decoupled_adamw", "lr": 1e-3}


def linears(count=152, width=64, device=GPU, dtype=None):
    """Twice as many tensors, in a stack of layers."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).to(device, dtype)


def counts_of_steps(model, optimizer, steps=2):
    found = []
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        with counted() as counts:
            optimizer.step()
        found.append(counts)
    return found


def cost(model, cfg, step=2):
    """The counts of that step of a new optimizer."""
    return counts_of_steps(model, build_optimizer(model, cfg), step)[-1]
