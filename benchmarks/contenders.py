"""The optimizers whose step is timed: ours, and each peer that is installed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from optfactory import build_optimizer, optim

Step = Callable[[], object]

OPTIONS = {"lr": 1e-4, "weight_decay": 1e-5}

LION, LION_INT8 = "optfactory LionW", "optfactory LionW, int8 state"
ADAM, ADAM_BF16, ADAM_INT8 = (
    f"optfactory AdamW{state}" for state in ("", ", bfloat16 state", ", int8 state")
)
TORCH_ADAM, ADD, COPY = "torch AdamW(fused=True)", "Tensor.add_", "Tensor.copy_"
RECIPE, TORCH_RECIPE = "optfactory AdamW, clip and schedule", "clip_grad_norm_, fused AdamW, LambdaLR"


class Peer(NamedTuple):
    rival: str
    """The one of ours that does the same work."""
    path: str
    options: dict[str, Any] | None = None
    only_on: str | None = None


PEERS = {
    "DeepSpeedCPULion": Peer(LION, "deepspeed.ops.lion.DeepSpeedCPULion", only_on="cpu"),
    "lion-pytorch": Peer(LION, "lion_pytorch.Lion"),
    "optimi Lion": Peer(LION, "optimi.Lion"),
    "bitsandbytes Lion8bit": Peer(LION_INT8, "bitsandbytes.optim.Lion8bit"),
    "flashoptim FlashLion": Peer(LION_INT8, "flashoptim.FlashLion", {"master_weight_bits": None}, "cuda"),
    TORCH_ADAM: Peer(ADAM, "torch.optim.AdamW", {"fused": True}),
    "DeepSpeedCPUAdam": Peer(ADAM, "deepspeed.ops.adam.DeepSpeedCPUAdam", only_on="cpu"),
    "bitsandbytes AdamW8bit": Peer(ADAM_INT8, "bitsandbytes.optim.AdamW8bit"),
    "flashoptim FlashAdamW": Peer(ADAM_INT8, "flashoptim.FlashAdamW", {"master_weight_bits": None}, "cuda"),
}
OURS = {
    LION: (optim.DecoupledLionW, None),
    LION_INT8: (optim.DecoupledLionW, "int8"),
    ADAM: (optim.DecoupledAdamW, None),
    ADAM_BF16: (optim.DecoupledAdamW, "bfloat16"),
    ADAM_INT8: (optim.DecoupledAdamW, "int8"),
}


def installed_peers(device: torch.device) -> list[str]:
    suited = [name for name, peer in PEERS.items() if peer.only_on in (None, device.type)]
    found = [name for name in suited if importlib.util.find_spec(PEERS[name].path.partition(".")[0])]
    if missing := [name for name in suited if name not in found]:
        print(f"Not installed, so left out: {', '.join(missing)}")
    return found


def contenders(params: list[nn.Parameter], peers: list[str]) -> dict[str, Step]:
    """They all step the same weights with the same gradients, and each has its own state."""
    steps: dict[str, Step] = {}
    for ours, (cls, state_dtype) in OURS.items():
        steps[ours] = cls(params, **OPTIONS, state_dtype=state_dtype, backend="fused").step
        steps |= {name: _peer(PEERS[name], params) for name in peers if PEERS[name].rival == ours}
    target, source = torch.randn(2, sum(param.numel() for param in params), device=params[0].device)
    return steps | {
        RECIPE: _our_recipe(params),
        TORCH_RECIPE: _torchs_recipe(params),
        ADD: lambda: target.add_(source),
        COPY: lambda: target.copy_(source),
    }


def _peer(peer: Peer, params: list[nn.Parameter]) -> Step:
    module, _, name = peer.path.rpartition(".")
    return getattr(importlib.import_module(module), name)(params, **OPTIONS, **peer.options or {}).step


def _our_recipe(params: list[nn.Parameter]) -> Step:
    keys = {"schedule": "cosine", "total_steps": 10**6, "clip_grad_norm": 1.0, "backend": "fused"}
    return build_optimizer(nn.ParameterList(params), {"name": "decoupled_adamw", **OPTIONS, **keys}).step


def _torchs_recipe(params: list[nn.Parameter]) -> Step:
    optimizer = torch.optim.AdamW(params, **OPTIONS, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10**6)

    def step() -> None:
        # It multiplies the gradients whatever their norm, so this limit times the same work and spoils no one's.
        nn.utils.clip_grad_norm_(params, 1e9, foreach=True)
        optimizer.step()
        scheduler.step()

    return step
