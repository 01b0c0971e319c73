"""DecoupledMuon on real gloo ranks: the weights of one process, with the arithmetic shared out."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from optfactory import ConfigError, build_optimizer
from optfactory.optim import DecoupledMuon, _muon
from tests.ranks import run_on_ranks
from tests.runs import Run, assert_equal, whole_weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

CONFIG = {
    "name": "decoupled_adamw",
    "lr": 0.01,
    "clip_grad_norm": 0.5,
    "param_groups": [
        {"modules": "up.weight", "optimizer": "decoupled_muon", "split": [4, 9]},
        {"modules": "qkv.weight", "optimizer": "decoupled_muon", "split": 3},
        {"role": "matrix", "optimizer": "decoupled_muon"},
    ],
}

WITH_ROWS = CONFIG | {
    "disable_grad": [{"modules": "experts", "rows": "1-2"}, {"modules": "down.weight", "rows": "2-4"}]
}


class Layer(nn.Module):
    """Odd sizes make uneven shards, and the gate's one row an empty one."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(8, 13), nn.Linear(13, 8), nn.Linear(8, 1)
        self.conv = nn.ConvTranspose1d(8, 8, 3, padding=1)
        self.experts = nn.Parameter(torch.randn(4, 8, 8) / 8)
        self.qkv, self.heads = nn.Linear(8, 9), 3  # Two ranks cut its second head in two.

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (self.heads, 3, 1)).unbind(-2)
        x = x + (query * key.tanh() * value).mean(-2)
        x = x + self.down(self.up(x).tanh()) * self.gate(x) + self.conv(x.mT).mT
        return x + torch.einsum("bti,eoi->ebto", x, self.experts).tanh().mean(0)


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(32, 8), Layer(), Layer(), nn.Linear(8, 32)).to(dtype)


@contextmanager
def counted():
    """Counts the arithmetic of matrix products, and the calls that move matrices."""
    counts = Counter()
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        FlopCounterMode(display=False) as flops,
    ):
        yield counts
    counts.update(flops=flops.get_total_flops(), collectives=gather.call_count + exchange.call_count)


def new_run(kind, dtype=torch.float64, cfg=CONFIG):
    model, rows = new_model(dtype), slice(None) if kind == "alone" else slice(dist.get_rank(), None, 2)
    if kind == "fsdp2":
        for module in (model[1], model[2], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    run = Run(cfg, model, rows)
    if kind == "ddp":
        run.model = DistributedDataParallel(model)
    return run


def last_step(run):
    run.until(3).backward(3)
    with counted() as counts:
        run.optimizer.step()
    return whole_weights(run.model), counts


def bare_step(params, make=DecoupledMuon, seed=0, **options):
    """The weights after a step on gradients that depend only on the seed."""
    generator, optimizer = torch.Generator().manual_seed(seed), make(params, lr=0.1, **options)
    for param in params:
        param.grad = like(param, torch.randn(param.shape, generator=generator).to(param.dtype))
    with counted() as counts:
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p.detach() for p in params], counts


def like(param, whole):
    if not hasattr(param, "device_mesh"):
        return whole
    copies = distribute_tensor(whole, param.device_mesh, [Replicate()] * param.device_mesh.ndim)
    return copies.redistribute(placements=param.placements)


def zeros(shape, count=4, mesh=None, placements=None, dtype=torch.float64):
    tensors = [torch.zeros(shape, dtype=dtype) for _ in range(count)]
    return [nn.Parameter(distribute_tensor(t, mesh, placements) if mesh else t) for t in tensors]


def on_two_ranks(folder):
    found = {kind: last_step(new_run(kind)) for kind in ("ddp", "fsdp2")}
    found["rows"] = [last_step(new_run(kind, cfg=WITH_ROWS))[0] for kind in ("ddp", "fsdp2")]
    found["ddp bfloat16"] = last_step(new_run("ddp", torch.bfloat16))
    new_run("fsdp2").until(2).save_dcp(folder / "two")
    found["resumed"] = last_step(new_run("fsdp2").load_dcp(folder / "two"))
    found["from one"] = last_step(new_run("fsdp2").load_dcp(folder / "one"))

    run = new_run("fsdp2").until(1)
    run.backward(1)
    run.optimizer.step()
    metrics = run.optimizer.report_per_parameter_metrics(run.model[1].up.weight, "w", {})
    found["metrics"] = run.optimizer.dist_reduce_metrics(run.optimizer.pre_reduce_metrics(metrics))

    mesh = init_device_mesh("cpu", (2,))
    found["whole experts"] = bare_step(zeros((3, 4, 6), 2, mesh, [Shard(0)]), layout="experts_out_in")
    found["cut experts"] = bare_step(zeros((3, 4, 6), 2, mesh, [Shard(2)]), layout="experts_out_in")
    found["float32"] = bare_step(zeros((9, 24), 3, mesh, [Shard(0)], torch.float32))
    found["one matrix"] = bare_step(zeros((1, 6), 1, mesh, [Shard(0)]))
    with mock.patch.object(_muon, "batch_elements", return_value=8):
        found["rounds"] = bare_step(zeros((5, 6), 5, mesh, [Shard(0)]))

    found["unrelated"] = bare_step(zeros((5, 6)), seed=dist.get_rank())
    found["all"] = bare_step(zeros((5, 6)), replicas="all")
    wrapper = DistributedDataParallel(nn.ParameterList(zeros((5, 6))))
    found["none"] = bare_step(list(wrapper.parameters()), replicas="none")
    wrapper = DistributedDataParallel(nn.ParameterList(zeros((5, 6))))
    found["zero"] = bare_step(
        list(wrapper.parameters()), ZeroRedundancyOptimizer, optimizer_class=DecoupledMuon
    )

    flattened = FullyShardedDataParallel(new_model(), use_orig_params=True, device_id=torch.device("cpu"))
    with pytest.raises(ConfigError) as caught:
        build_optimizer(flattened, CONFIG)
    return found | {"fsdp1": str(caught.value)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("muon")


@pytest.fixture(scope="module")
def ranks(folder):
    new_run("alone").until(2).save_dcp(folder / "one")
    return run_on_ranks(on_two_ranks, folder)


@pytest.mark.parametrize(("kind", "collectives"), [("ddp", 1), ("fsdp2", 2)])
def test_two_ranks_share_the_work_and_reach_the_weights_of_one(ranks, kind, collectives):
    expected, alone = last_step(new_run("alone"))
    for weights, counts in (rank[kind] for rank in ranks):
        torch.testing.assert_close(weights, expected)
        assert 0 < counts["flops"] <= 0.6 * alone["flops"]
        assert counts["collectives"] == collectives
    assert sum(rank[kind][1]["flops"] for rank in ranks) == alone["flops"]


def test_held_rows_and_experts_stay_and_the_others_move_as_in_one_process(ranks):
    alone, start = last_step(new_run("alone", cfg=WITH_ROWS))[0], whole_weights(new_model())
    torch.testing.assert_close(ranks[1]["rows"], [alone] * 2)
    for weights in (alone, *ranks[1]["rows"]):
        for name, held in [("1.experts", [1, 2]), ("2.down.weight", [2, 3, 4])]:
            assert [at for at, row in enumerate(weights[name]) if row.equal(start[name][at])] == held


def test_bfloat16_replicas_stay_identical(ranks):
    assert_equal(ranks[0]["ddp bfloat16"][0], ranks[1]["ddp bfloat16"][0])


def test_a_checkpoint_loads_on_the_same_or_another_number_of_ranks(ranks, folder):
    expected = ranks[0]["fsdp2"][0]
    assert_equal(ranks[0]["resumed"][0], expected)
    torch.testing.assert_close(ranks[0]["from one"][0], expected)
    torch.testing.assert_close(last_step(new_run("alone").load_dcp(folder / "two"))[0], expected)


def test_the_monitor_gives_the_norms_of_a_whole_sharded_weight(ranks):
    run = new_run("alone").until(1)
    run.backward(1)
    run.optimizer.step()
    expected = run.optimizer.report_per_parameter_metrics(run.model[1].up.weight, "w", {})
    torch.testing.assert_close(ranks[1]["metrics"], expected)


@pytest.mark.parametrize(
    ("case", "params", "collectives"),
    [
        ("whole experts", {"shape": (3, 4, 6), "count": 2}, 0),
        ("cut experts", {"shape": (3, 4, 6), "count": 2}, 2),
        ("float32", {"shape": (9, 24), "count": 3, "dtype": torch.float32}, 2),
        ("one matrix", {"shape": (1, 6), "count": 1}, 2),
        ("rounds", {"shape": (5, 6), "count": 5}, 6),
        ("all", {"shape": (5, 6)}, 1),
        ("none", {"shape": (5, 6)}, 0),
        ("zero", {"shape": (5, 6)}, 0),
    ],
)
def test_ranks_communicate_only_as_far_as_they_must(ranks, case, params, collectives):
    expected, _ = bare_step(zeros(**params), layout="experts_out_in" if "experts" in case else None)
    for weights, counts in (rank[case] for rank in ranks):
        torch.testing.assert_close(
            weights, expected, **({"atol": 1e-3, "rtol": 0} if case == "float32" else {})
        )
        assert counts["collectives"] == collectives


def test_ranks_that_nothing_marks_as_replicas_keep_to_themselves(ranks):
    for seed, rank in enumerate(ranks):
        assert_equal(rank["unrelated"][0], bare_step(zeros((5, 6)), seed=seed)[0])


def test_fsdp1_is_refused_with_the_way_out(ranks):
    assert all("up.weight: FSDP1" in rank["fsdp1"] and "fully_shard" in rank["fsdp1"] for rank in ranks)


def mlps():
    torch.manual_seed(0)
    sizes = [(6, 12), (12, 6)] * 4
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)).double()


def on_four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    hybrid = fully_shard(mlps(), mesh=mesh)
    styles = {str(at): RowwiseParallel() if at % 2 else ColwiseParallel() for at in range(8)}
    parallel = fully_shard(parallelize_module(mlps(), mesh["tp"], styles), mesh=mesh["dp"])
    shared = [bare_step(list(model.parameters())) for model in (hybrid, parallel)]
    return shared, bare_step(zeros((5, 6), 1), replicas="all")


def test_hybrid_sharding_and_tensor_parallelism_share_the_work_among_four():
    expected, alone = bare_step(list(mlps().parameters()))
    lone, _ = bare_step(zeros((5, 6), 1))
    for shared, (of_one_owner, calls) in run_on_ranks(on_four_ranks, world_size=4):
        assert_equal(of_one_owner, lone)
        assert calls["collectives"] == 0  # No gather, which would be three quarters padding.
        for weights, counts in shared:
            torch.testing.assert_close(weights, expected)
            assert counts["flops"] == alone["flops"] / 4


def with_uneven_inputs():
    model = DistributedDataParallel(new_model())
    optimizer = build_optimizer(model, CONFIG)
    with model.join():
        for _ in range(1 + 2 * dist.get_rank()):
            model(torch.arange(6)[None]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return whole_weights(model)


def test_under_join_no_rank_waits_for_one_that_has_run_out_of_data():
    assert_equal(*run_on_ranks(with_uneven_inputs))
