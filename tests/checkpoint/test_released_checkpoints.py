"""Checkpoints in `tests/samples/` are in a released format. Every later release must resume them.

Never write a folder again. For a new format, add one, under the oldest torch that is supported:
python -m tests.checkpoint.test_released_checkpoints tests/samples/VERSION/checkpoints
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from optfactory import current_stage
from tests.runs import Run, whole_weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

STAGES = [
    {"name": "head", "steps": 2, "train_only": {"modules": "2"}},
    {"name": "body", "steps": 3, "warmup_steps": 3, "train_only": {"modules": "1"}},
    {"name": "all"},
]
BIASES = {"name": "biases", "role": "bias", "lr_scale": 0.5}
CONFIGS = {
    "decoupled_lionw": {"weight_decay": 1e-4},
    "decoupled_adamw": {"amsgrad": True},
    "adalr_lion": {},
    "clip_lion": {},
    "adamw": {
        "param_groups": [{**BIASES, "optimizer": "decoupled_sgdw", "momentum": 0.9, "weight_decay": 0}]
    },
}
THROUGH_DCP = "adalr_lion"


class FixedRun(Run):
    """Its model and gradients depend on no other test's code, and on no random numbers."""

    def __init__(self, name):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2, bias=False), nn.Linear(2, 3))
        super().__init__(
            {"name": name, "lr": 0.01, "param_groups": [BIASES], "stages": STAGES, **CONFIGS[name]}, model
        )

    def backward(self, step):
        for param in self.model.parameters():
            if param.requires_grad:
                param.grad = (torch.arange(param.numel()) + 2.0 * step + 1).sin().view_as(param)


def assert_goes_on_as_it_did(run, folder, name):
    assert current_stage(run.optimizer) == "body"
    expected = torch.load(folder / f"{name}.pt", weights_only=True)["final"]
    torch.testing.assert_close(whole_weights(run.until(8).model), expected, rtol=0, atol=1e-6)


FOLDERS = sorted(Path(__file__).parents[1].glob("samples/*/checkpoints"))


def test_there_is_a_released_format():
    assert FOLDERS


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
def test_a_released_checkpoint_from_torch_save_resumes(folder, name):
    saved = torch.load(folder / f"{name}.pt", weights_only=True)["saved"]
    assert_goes_on_as_it_did(FixedRun(name).load(saved), folder, name)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
def test_a_released_checkpoint_from_dcp_resumes(folder):
    run = FixedRun(THROUGH_DCP)
    state = run.dcp_state()
    # A scheduler's keys depend on torch's version, and DCP would insist on today's.
    state["scheduler"] = {"last_epoch": 0}
    dcp.load(state, checkpoint_id=folder / "dcp")
    assert_goes_on_as_it_did(run.set_dcp_state(state), folder, THROUGH_DCP)


def write(folder):
    folder.mkdir(parents=True)
    for name in CONFIGS:
        run = FixedRun(name).until(3)
        if name == THROUGH_DCP:
            run.save_dcp(folder / "dcp")
        torch.save({"saved": run.save(), "final": whole_weights(run.until(8).model)}, folder / f"{name}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
