"""`skip_spikes`"""

import math
import pickle
import statistics

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from optfactory import build_optimizer, step_stats
from tests.planning import plan, refusal
from tests.ranks import run_on_ranks

BLOCK = {"name": "adamw", "skip_spikes": {"sigma": 2, "window": 6}}


def skips(model, optimizer, norms):
    """For each step, whether the weight stood still."""
    found = []
    for norm in norms:
        before, model.weight.grad = model.weight.item(), torch.full((1, 1), float(norm))
        optimizer.step()
        found.append(model.weight.item() == before)
    return found


def new_run(**block):
    model = nn.Linear(1, 1)
    return model, build_optimizer(model, BLOCK | block)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 1.5, 2.25, 7, 50, math.inf, math.nan]), max_size=20))
def test_it_skips_what_lies_far_above_the_last_finite_norms(norms):
    expected, recent = [], []
    for norm in norms:
        is_spike = len(recent) >= 3 and norm > statistics.mean(recent) + 2 * statistics.stdev(recent)
        expected.append(is_spike or not math.isfinite(norm))
        recent = [*recent, norm][-6:] if math.isfinite(norm) else recent
    model, optimizer = new_run()
    assert skips(model, optimizer, norms) == expected
    assert step_stats(optimizer) == {"skipped_steps": sum(expected)}


def test_a_skip_moves_no_schedule_and_sees_the_norm_before_clipping():
    model, optimizer = new_run(schedule="inverse_sqrt", clip_grad_norm=0.1)
    assert skips(model, optimizer, [0.1, 0.1, 0.1, 0.1, 9]) == [False] * 4 + [True]
    assert optimizer.param_groups[0]["run_step"] == optimizer.state[model.weight]["step"] == 4


@pytest.mark.parametrize(("second", "skipped"), [({}, False), ({"disable_grad": "bias"}, True)])
def test_it_starts_anew_only_when_what_trains_changes(second, skipped):
    model, optimizer = new_run(stages=[{"steps": 4, "disable_grad": "bias"}, second])
    assert skips(model, optimizer, [1, 1, 1, 1, 9])[-1] == skipped


def test_the_window_survives_dcp_and_a_pickle(tmp_path):
    model, optimizer = new_run()
    skips(model, optimizer, [1, 2, 1, 2])
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    resumed = new_run()
    dcp.load(state := get_optimizer_state_dict(*resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*resumed, state)
    for run in (resumed, pickle.loads(pickle.dumps((model, optimizer)))):
        assert skips(*run, [9, 2]) == [True, False]


def spike_on_one_rank():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sharded = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    optimizer, norms = build_optimizer(sharded, BLOCK), [1, 1, 1, 1, 9 if dist.get_rank() else 1]
    for norm in norms:
        sharded.weight.grad = torch.ones_like(sharded.weight)
        sharded.weight.grad.to_local().mul_(norm)
        optimizer.step()
    return skips(*new_run(), norms), step_stats(optimizer)


def test_ranks_agree():
    assert run_on_ranks(spike_on_one_rank) == [([False] * 4 + [True], {"skipped_steps": 1})] * 2


def test_the_short_form_and_bad_values():
    assert plan(skip_spikes=4).recipe["skip_spikes"] == {"sigma": 4, "window": 128}
    assert refusal(skip_spikes=0).startswith("skip_spikes: ")
    assert refusal(skip_spikes={"window": 1}).startswith("skip_spikes.window: ")
