"""Each feature gives on the second device what it gives on the CPU, and waits for the device only where it must."""

import copy

import pytest
import torch
from torch import nn

from optfactory import build_optimizer, step_stats
from tests.device import backend
from tests.device.runs import FEATURES, STEPS, assert_close, new_model, train
from tests.device.steps import GPU, OURS, counts_of_steps, linears
from tests.models import fill_gradients, weights
from tests.saving import through_file


@pytest.mark.parametrize("has_triton", [True, False], ids=["triton", "no_triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_run_and_its_resume_match_the_cpus(feature, dtype, has_triton):
    backend.use_triton(has_triton)
    cfg, syncs = FEATURES[feature]
    on_cpu, model = new_model("cpu", dtype), new_model(GPU, dtype)
    expected, optimizer = build_optimizer(on_cpu, cfg), build_optimizer(model, cfg)
    train(on_cpu, expected, range(STEPS))
    counts = train(model, optimizer, range(2))
    saved = through_file([model.state_dict(), optimizer.state_dict()], map_location=GPU)
    counts += train(model, optimizer, range(2, STEPS))
    assert_close(model, on_cpu)
    assert step_stats(optimizer) == pytest.approx(step_stats(expected), rel=0.02)
    assert [each["sync"] for each in counts[1:4]] == [syncs] * 3

    resumed = new_model(GPU, dtype)
    optimizer = build_optimizer(resumed, cfg)
    for part, state in zip((resumed, optimizer), saved, strict=True):
        part.load_state_dict(state)
    train(resumed, optimizer, range(2, STEPS))
    assert_close(resumed, model, is_exact=True)


@pytest.mark.parametrize(
    "keys", [{}, {"state_dtype": "int8"}, {"backend": "fused"}, {"name": "decoupled_muon"}], ids=str
)
@pytest.mark.parametrize("devices", [("cpu", GPU), (GPU, "cpu"), (GPU, "fake:1")], ids=str)
def test_our_state_follows_a_model_that_is_moved_between_steps(devices, keys):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2))).to(devices[0])
    twin = copy.deepcopy(model)
    for each, later in ((model, devices[1]), (twin, devices[0])):
        optimizer = build_optimizer(each, OURS | keys)
        for step in range(3):
            fill_gradients(each.to(later) if step else each, step)
            optimizer.step()
    torch.testing.assert_close(weights(model.cpu()), weights(twin.cpu()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["decoupled_adamw", "adamw"])
def test_a_model_on_several_devices_with_an_offloaded_frozen_weight(name):
    """`device_map` leaves a weight on the meta device if its values are on the disk."""

    def stats_of(*devices):
        offloaded = nn.Linear(64, 64, device="meta").requires_grad_(False)
        model = nn.Sequential(offloaded, *(linears(1, device=device) for device in devices))
        optimizer = build_optimizer(model, {"name": name, "clip_grad_norm": 1, "monitor_every": 1})
        counts_of_steps(model, optimizer, 6)
        return step_stats(optimizer)

    assert stats_of(GPU, "fake:1", "cpu") == pytest.approx(stats_of("cpu", "cpu", "cpu"))


@pytest.mark.parametrize("devices", [(GPU, "fake:1"), ("cpu", GPU)], ids=str)
def test_step_in_backward_where_two_devices_run_their_backward_passes_at_once(devices):
    def run(keys):
        towers = nn.ModuleList(linears(8, device=device) for device in devices)
        optimizer = build_optimizer(towers, OURS | keys)
        for _ in range(6):
            outputs = (
                tower(torch.ones(64, device=device)) for tower, device in zip(towers, devices, strict=True)
            )
            sum(output.to(GPU) for output in outputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(towers.cpu())

    torch.testing.assert_close(run({"step_in_backward": True}), run({}), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_muon"])
@pytest.mark.parametrize(
    "keys", [{}, {"clip_grad_norm": 1, "monitor_every": 1, "state_dtype": "int8"}], ids=str
)
def test_rows_of_bfloat16_weights_with_float32_gradients(name, keys):
    model = nn.Linear(64, 8, bias=False).to(GPU, torch.bfloat16)
    model.weight.grad_dtype = torch.float32
    before = model.weight.detach().cpu()
    rows = {"train_only": {"param_str_match": "weight", "rows": "0-3"}}
    optimizer = build_optimizer(model, {"name": name, "lr": 0.1} | rows | keys)
    model(torch.ones(64, device=GPU, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert (model.weight.cpu() != before).any(1).tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_lionw"])
def test_the_batched_check_of_the_moments_names_the_spoilt_one(name, state_dtype):
    model = linears(40)
    optimizer = build_optimizer(model, {"name": name, "state_dtype": state_dtype})
    counts_of_steps(model, optimizer, 4)
    state = optimizer.state[model[31].weight]
    state["exp_avg_codes" if state_dtype else "exp_avg"][5, 7] = -128 if state_dtype else torch.nan
    with pytest.warns(Warning, match="exp_avg is not finite for 31.weight,"):
        counts_of_steps(model, optimizer, 1)
