"""Checkpoints, pickles and snapshots of each release since 0.2.0 open, and their runs go on as they did.

The folders in `samples/` stand for users' files, and are never written again. For a new format, add one, under an
old torch: python -m tests.test_stored_data tests/samples/VERSION
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from optfactory import build_optimizer, current_stage, plan_optimizer, step_stats
from optfactory.testing import assert_plan_snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

CUT, END, SPOILT_STEP = 6, 12, 3
RECIPE = {
    "lr": 0.01,
    "total_steps": END,
    "schedule": {"name": "cosine", "warmup": "25%", "floor": 0.1},
    "clip_grad_norm": 1.0,
    "on_nonfinite": "skip",
    "monitor_every": 2,
    "stages": [
        {"name": "head", "steps": 2, "train_only": {"modules": "head"}, "lr_scale": 2},
        {"name": "tune", "unfreeze_every": 2, "warmup_steps": 2, "schedule": {"name": "wsd", "decay": 3}},
    ],
}
TABLE = {"name": "table", "modules": "embed", "schedule": {"name": "step", "milestones": [7], "gamma": 0.5}}
ROWS = {
    "lr": 0.01,
    "disable_grad": {"modules": "embed", "rows": "0-1"},
    "param_groups": [{"modules": "embed", "rows": -1, "lr_scale": 0.5}],
}
CONFIGS = {
    "recipe": RECIPE | {"name": "decoupled_adamw", "param_groups": [TABLE]},
    "torch_recipe": RECIPE | {"name": "adamw"},
    "rows": ROWS | {"name": "decoupled_adamw"},
    "int8": RECIPE | {"name": "decoupled_adamw", "state_dtype": "int8"},
    "muon": {
        "name": "decoupled_adamw",
        "lr": 0.01,
        "param_groups": [
            {"modules": "layers", "ndim": 2, "optimizer": "decoupled_muon", "state_dtype": "int8"}
        ],
    },
    "outside": RECIPE | {"name": "optimi.AdamW"},
    "curves": {
        "name": "adamw",
        "lr": 0.01,
        "rounding": "stochastic",
        "total_steps": "1200tok",
        "tokens_per_step": 100,
        "schedule": [{"from": 0, "to": 1, "steps": "200tok"}, {"name": "power", "power": 2, "to": 0.1}],
        "weight_decay": {"name": "cosine", "from": 0.04, "to": 0.4},
        "betas": [{"from": 0.85, "to": 0.95}, 0.999],
        "skip_spikes": {"sigma": 50, "window": 4},
        "stages": [
            {"steps": 3, "unfreeze_every": "200tok", "train_only": {"layers": "1-2"}},
            {"warmup_steps": 5},
        ],
        "on_overlap": "merge",
        "param_groups": [{"role": "bias", "weight_decay": 0}, {"modules": "head", "schedule": "operator.ne"}],
    },
}
SINCE = {"curves": (0, 3, 0)}
# Other processors round Muon's products, and with them eight-bit codes, in other ways. A step moves a weight by 1e-2.
# Other rounding noise than the samples had moves AdamW's weights by up to 1.3e-3, and losing its codes by 3e-2.
TOLERANCES = {"int8": 2e-3, "muon": 2e-3}
FOLDERS = [path for path in sorted(Path(__file__).with_name("samples").iterdir()) if path.name != "0.1.0"]
every_sample = pytest.mark.parametrize(
    ("folder", "name"),
    [
        pytest.param(folder, name, id=f"{folder.name}-{name}")
        for folder in FOLDERS
        for name in CONFIGS
        if tuple(map(int, folder.name.split("."))) >= SINCE.get(name, ())
    ],
)


def new_model():
    """Its weights and gradients depend on no random numbers."""
    layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 2), nn.LayerNorm(2)) for _ in range(3))
    model = nn.ModuleDict({"embed": nn.Embedding(4, 32), "layers": layers, "head": nn.Linear(2, 4)})
    for param in model.parameters():
        param.data = wave(param, 0) / 2
    return model


def wave(param, phase):
    return (torch.arange(param.numel()) ** 2 / 7 + 2.0 * phase + 1).sin().view_as(param)


def train(model, optimizer, steps):
    for step in steps:
        for param in model.parameters():
            if param.requires_grad:
                param.grad = wave(param, step + 1)
        if step == SPOILT_STEP and "skipped_steps" in optimizer.param_groups[0]:
            model.head.bias.grad[0] = torch.nan
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": model.state_dict(), "stage": current_stage(optimizer), "stats": step_stats(optimizer)}


def assert_goes_on_as_it_did(model, optimizer, folder, name):
    expected, found = torch.load(folder / f"{name}.pt")["final"], train(model, optimizer, range(CUT, END))
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=TOLERANCES.get(name, 1e-6))
    assert found["stage"] == expected["stage"]
    assert found["stats"] == pytest.approx(expected["stats"], rel=1e-2)


def test_there_are_samples():
    assert {"0.2.0", "0.3.0"} <= {folder.name for folder in FOLDERS}


@every_sample
def test_a_whole_checkpoint_resumes(folder, name):
    model, saved = new_model(), torch.load(folder / f"{name}.pt")
    optimizer = build_optimizer(model, CONFIGS[name])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.state_dict()["param_groups"][0].keys() >= saved["optimizer"]["param_groups"][0].keys()
    assert_goes_on_as_it_did(model, optimizer, folder, name)


def as_dcp_has_it(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@every_sample
def test_a_dcp_checkpoint_resumes(folder, name):
    model = new_model()
    optimizer = build_optimizer(model, CONFIGS[name])
    state = as_dcp_has_it(model, optimizer)
    dcp.load(state, checkpoint_id=folder / f"{name}.dcp")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_goes_on_as_it_did(model, optimizer, folder, name)


@every_sample
def test_a_pickled_optimizer_goes_on(folder, name):
    model, (params, optimizer) = new_model(), pickle.loads((folder / f"{name}.pkl").read_bytes())
    for path, param in params.items():
        owner, _, key = path.rpartition(".")
        setattr(model.get_submodule(owner), key, param)
    assert step_stats(optimizer) == torch.load(folder / f"{name}.pt")["stats"]
    assert_goes_on_as_it_did(model, optimizer, folder, name)


@every_sample
def test_a_snapshot_and_a_pickled_plan_still_match(folder, name):
    plan = plan_optimizer(new_model(), CONFIGS[name])
    assert (folder / f"{name}.json").exists()
    assert_plan_snapshot(plan, folder / f"{name}.json")
    assert_plan_snapshot(pickle.loads((folder / f"{name}.plan.pkl").read_bytes()), folder / f"{name}.json")


def write(folder):
    folder.mkdir(parents=True)
    for name, config in CONFIGS.items():
        plan = plan_optimizer(model := new_model(), config)
        assert_plan_snapshot(plan, folder / f"{name}.json", update=True)
        (folder / f"{name}.plan.pkl").write_bytes(pickle.dumps(plan))
        optimizer = build_optimizer(model, config)
        stats = train(model, optimizer, range(CUT))["stats"]
        (folder / f"{name}.pkl").write_bytes(pickle.dumps((dict(model.named_parameters()), optimizer)))
        dcp.save(as_dcp_has_it(model, optimizer), checkpoint_id=folder / f"{name}.dcp")
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "stats": stats}
        saved = pickle.loads(pickle.dumps(saved))
        torch.save(saved | {"final": train(model, optimizer, range(CUT, END))}, folder / f"{name}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
