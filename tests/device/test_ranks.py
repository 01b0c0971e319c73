"""Two ranks, with a process group that serves only the device, as NCCL does."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from optfactory import all_stages_trainable, build_optimizer, load_optimizer_state, step_stats
from tests.device import backend
from tests.device.runs import FEATURES, INT8, OURS, STEPS, assert_close, new_model, train
from tests.device.steps import counts_of_steps
from tests.ranks import run_on_ranks
from tests.runtime.experts import BOTH_EXPERTS, counted_loads


def sharded(device, is_offloaded=False):
    model, mesh = new_model("cpu" if is_offloaded else device), init_device_mesh("fake", (2,))
    policy = CPUOffloadPolicy(pin_memory=False) if is_offloaded else OffloadPolicy()
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, offload_policy=policy)
    return model


class Whole(nn.Module):
    """What `assert_close` reads of a sharded model, whose offloaded shards cannot be gathered where they are."""

    def __init__(self, model, device):
        super().__init__()
        self.whole = {
            name: param.detach().to(device).full_tensor() for name, param in model.named_parameters()
        }

    def named_parameters(self, *args, **kwargs):
        return iter(self.whole.items())


def state_of(model, optimizer):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


def every_feature(wrapper, folder):
    device, own_rows = backend.device_of_rank(), slice(dist.get_rank(), None, 2)
    backend.use_triton()
    for feature, (cfg, syncs) in FEATURES.items():
        if wrapper == "ddp" and cfg.get("step_in_backward"):
            continue
        alone = new_model("cpu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: False)
            train(alone, build_optimizer(alone, cfg), range(STEPS))
        if wrapper == "ddp":
            optimizer = build_optimizer(model := new_model(device), cfg)
            with all_stages_trainable(optimizer):
                wrapped = DistributedDataParallel(model, find_unused_parameters="stages" in cfg)
            train(wrapped, optimizer, range(STEPS), device, own_rows)
            assert_close(model, alone)
            continue
        model, resumed = (sharded(device, wrapper == "offload") for _ in range(2))
        optimizer, resumed_optimizer = (build_optimizer(each, cfg) for each in (model, resumed))
        counts = train(model, optimizer, range(3), device, own_rows)
        if wrapper == "fsdp2" and not syncs:
            assert counts[1]["sync"] == 0, feature
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / feature)
        dcp.load(saved := state_of(resumed, resumed_optimizer), checkpoint_id=folder / feature)
        set_state_dict(resumed, resumed_optimizer, **saved)
        for each, its_optimizer in ((model, optimizer), (resumed, resumed_optimizer)):
            train(each, its_optimizer, range(3, STEPS), device, own_rows)
        assert_close(Whole(model, device), alone)
        assert_close(Whole(resumed, device), Whole(model, device), is_exact=True)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "offload"])
def test_every_feature_matches_one_cpu_and_resumes_exactly(wrapper, tmp_path):
    run_on_ranks(every_feature, wrapper, tmp_path, backend="fake:gloo")


def load_whole_state_into_offloaded_shards():
    device = backend.device_of_rank()
    for saved_keys, keys in ((INT8, INT8), ({}, INT8), (INT8, {})):
        whole, model = new_model("cpu"), sharded(device, is_offloaded=True)
        train(whole, saving := build_optimizer(whole, OURS | saved_keys), range(1))
        optimizer = build_optimizer(model, OURS | keys)
        assert not load_optimizer_state(optimizer, saving.state_dict()).fresh
        states = [value for state in optimizer.state.values() for value in state.values()]
        assert {value.to_local().device.type for value in states if isinstance(value, torch.Tensor)} == {
            "cpu"
        }
        train(model, optimizer, range(1), device)


def test_a_whole_checkpoint_stays_offloaded_when_it_is_sharded():
    run_on_ranks(load_whole_state_into_offloaded_shards, backend="fake:gloo")


def step_parts_of_a_pipeline(sets_device):
    def holding(numbers):
        return nn.ModuleDict(
            {"layers": nn.ModuleDict({str(n): nn.Linear(32, 32, bias=False) for n in numbers})}
        )

    device, found = backend.device_of_rank(sets_device), []
    with torch.device("meta"):
        whole = holding(range(2))
    controls = {"clip_grad_norm": 1, "monitor_every": 1, "on_nonfinite": "skip", "skip_spikes": 6}
    for keys in ({}, {"frozen_modules": "layers.0"}, {"frozen_modules": "layers.0", "drop_frozen": True}):
        part = holding([dist.get_rank()]).to(device)
        optimizer = build_optimizer(part, OURS | controls | keys, whole=whole)
        counts = counts_of_steps(part, optimizer)[-1]
        found.append((step_stats(optimizer)["grad_norm"] ** 2, counts["cpu_collective"]))
    return found


@pytest.mark.parametrize(("groups", "sets_device"), [("fake:gloo", False), ("cpu:gloo,fake:gloo", True)])
def test_a_pipelines_parts_meet_on_the_device_even_if_one_trains_nothing(groups, sets_device):
    expected = [(pytest.approx(squares), 0) for squares in (2048, 1024, 1024)]
    assert run_on_ranks(step_parts_of_a_pipeline, sets_device, backend=groups) == [expected] * 2


def clip_with_experts():
    device = backend.device_of_rank()
    return [counted_loads(wrapper, device) for wrapper in ("ddp", "fsdp2")]


def test_each_ranks_own_experts_count_in_the_norm():
    assert run_on_ranks(clip_with_experts, backend="fake:gloo") == [[BOTH_EXPERTS] * 2] * 2
