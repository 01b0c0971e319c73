"""Rows beside what looks at a whole tensor, beside bfloat16, and on shards."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from optfactory import build_optimizer
from optfactory.optim import _adaptive
from tests.ranks import run_on_ranks
from tests.runs import assert_equal, whole_weights

SCALED = [{"rows": "0-2", "lr_scale": 0.5}]


def table(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(32, 16, bias=False, dtype=dtype)


def train(model, config, steps, gradient):
    optimizer = build_optimizer(model, config)
    for step in range(steps):
        model.weight.grad = torch.zeros_like(model.weight).copy_(gradient(step))
        optimizer.step()
    return optimizer


def noise(step):
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(step)) * (1000 if step == 12 else 1)


@pytest.mark.parametrize("name", ["adalr_lion", "clip_lion"])
def test_an_adaptive_lion_tracks_the_whole_tensor_and_only_the_scale_differs(name, monkeypatch):
    monkeypatch.setattr(_adaptive, "DELAY", 4)
    plain, scaled = table(torch.float64), table(torch.float64)
    config = {"name": name, "outlier_threshold": 3}
    states = [
        train(m, c, 16, noise).state[m.weight]
        for m, c in ((plain, config), (scaled, config | {"param_groups": SCALED}))
    ]
    assert states[0].get("clipped_batches") or states[0]["outlier_timestamp"]
    assert_equal(*states)
    expected = plain.weight - table(torch.float64).weight
    expected[:3] /= 2
    torch.testing.assert_close(scaled.weight - table(torch.float64).weight, expected)


@pytest.mark.parametrize("name", ["decoupled_muon", "decoupled_adamw", "optimi.AdamW"])
def test_scaled_rows_of_a_bfloat16_weight_move_by_their_scale(name):
    model = table(torch.bfloat16)
    start = nn.init.constant_(model.weight, 0.05).detach().float()
    config = {
        "name": name,
        "lr": 1e-4,
        "weight_decay": 0,
        "param_groups": [{"rows": "0-7", "lr_scale": 0.25}],
    }
    train(model, config, 60, lambda _: noise(0))
    moved = (start - model.weight.detach().float()) * noise(0).sign()
    assert (moved[:8].mean() / moved[8:].mean()).item() == pytest.approx(0.25, abs=0.08)


ROUNDED = [
    {"name": name, "lr": 1e-3, "disable_grad": {"rows": "5-9"}, "param_groups": SCALED, **options}
    for name, options in [
        ("decoupled_adamw", {}),
        ("decoupled_adamw", {"state_dtype": "int8"}),
        ("clip_lion", {}),
        ("adamw", {}),
    ]
]


def rounded_on_shards():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    mesh, found = init_device_mesh("cpu", (2,)), []
    for config in ROUNDED:
        model = fully_shard(table(torch.bfloat16), mesh=mesh)
        train(
            model,
            config,
            4,
            lambda step, like=model.weight: distribute_tensor(noise(step), mesh, like.placements),
        )
        found.append(whole_weights(model))
    return found


def test_shards_with_rows_round_as_the_whole_tensor_does():
    models = [table(torch.bfloat16) for _ in ROUNDED]
    for model, config in zip(models, ROUNDED, strict=True):
        train(model, config, 4, noise)
    assert_equal(run_on_ranks(rounded_on_shards), [list(map(whole_weights, models))] * 2)


def test_a_parameter_without_a_name_in_another_group_is_not_taken_for_a_flat_one():
    model, temperature = nn.Embedding(4, 2), nn.Parameter(torch.ones(()))
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, "train_only": {"rows": 0}})
    optimizer.param_groups.append({**optimizer.defaults, "params": [temperature]})
    temperature.backward()
    optimizer.step()
    assert temperature == 0


def test_scaled_bfloat16_rows_move_their_share_under_a_class_that_counts_no_steps():
    torch.manual_seed(0)
    model = nn.Linear(32, 32, bias=False, dtype=torch.bfloat16)
    start = nn.init.constant_(model.weight, 0.05).detach().float()
    optimizer = build_optimizer(
        model, {"name": "sgd", "lr": 1e-3, "param_groups": [{"rows": "0-15", "lr_scale": 0.25}]}
    )
    for _ in range(20):
        model.weight.grad = torch.rand(32, 32).bfloat16() / 2 + 0.25
        optimizer.step()
    slow, fast = (start - model.weight.detach()).view(2, -1).mean(1)
    assert slow / fast == pytest.approx(0.25, rel=0.1)
