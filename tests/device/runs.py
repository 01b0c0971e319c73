"""A config for each feature, and a short run of it on any device."""

import torch

from optfactory.optim import _matrices
from tests.device.backend import counted
from tests.models import Decoder
from tests.runs import batch, loss_of, whole_weights

# Muon multiplies in bfloat16 on a device, and on some CPUs in float32. These runs are compared.
_matrices.product_dtype = lambda device: torch.bfloat16

STEPS = 7
# A large eps keeps Adam from turning a last-place difference in a tiny gradient into a whole step.
OURS = {"name": "decoupled_adamw", "lr": 1e-2, "eps": 1e-3, "total_steps": STEPS}
TORCHS = OURS | {"name": "adamw", "lr": 0.05}
RECIPE = {
    "schedule": {"name": "cosine", "warmup": 2},
    "weight_decay": {"from": 1e-5, "to": 1e-4},
    "layer_decay": 0.8,
    "stages": [{"steps": 4, "frozen_modules": "layers.0"}, {"warmup_steps": 2}],
}
ROWS = {"disable_grad": {"role": "embedding", "rows": "0-19"}}
MUON = {"param_groups": [{"role": "matrix", "optimizer": "decoupled_muon"}]}
CLIP, INT8, IN_BACKWARD = {"clip_grad_norm": 0.1}, {"state_dtype": "int8"}, {"step_in_backward": True}

# With the number of times that each step waits for the device.
FEATURES = {
    "ours": (OURS | RECIPE | ROWS | CLIP, 0),
    "torch's": (TORCHS | RECIPE | ROWS | CLIP, 0),
    "int8": (OURS | RECIPE | ROWS | CLIP | INT8, 0),
    "sgd": ({"name": "decoupled_sgdw", "lr": 0.1, "momentum": 0.9, "nesterov": True} | INT8, 0),
    "muon": (OURS | RECIPE | MUON | CLIP, 0),
    "adaptive lion": ({"name": "clip_lion", "lr": 1e-5}, 1),
    "monitor": (OURS | RECIPE | CLIP | {"monitor_every": 1}, 1),
    "on_nonfinite": (OURS | {"on_nonfinite": "skip"}, 1),
    "skip_spikes": (OURS | {"skip_spikes": {"window": 4, "sigma": 100}}, 1),
    "in backward": (OURS | RECIPE | ROWS | INT8 | IN_BACKWARD, 0),
    "in backward, muon and torch's": (TORCHS | RECIPE | MUON | IN_BACKWARD | {"weight_decay": 0}, 0),
    "in backward, monitored": (OURS | IN_BACKWARD | {"monitor_every": 1}, 1),
}


def new_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    return Decoder(depth=2, width=32).to(device, dtype)


def train(model, optimizer, steps, device=None, rows=slice(None)):
    """The counts of each step. They take in the backward pass where the optimizer works in it."""
    found, device = [], device or next(model.parameters()).device
    for step in steps:
        loss = loss_of(model, batch(step)[rows].to(device))
        with counted() as counts:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        found.append(counts)
    return found


def assert_close(model, expected, is_exact=False):
    """The runs must part by little, beside how far they have moved. Stochastic rounding magnifies any difference."""
    found, expected = ({k: v.cpu().float() for k, v in whole_weights(m).items()} for m in (model, expected))
    start = whole_weights(new_model("cpu", next(model.parameters()).dtype))
    apart, moved = (
        sum((expected[k] - other[k]).square().sum() for k in found).sqrt() for other in (found, start)
    )
    assert moved > 0
    assert (
        apart <= (0 if is_exact else 0.02 if next(model.parameters()).dtype == torch.float32 else 0.3) * moved
    )
