"""Two real ranks, with replicated and with sharded weights, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from optfactory.optim import _adaptive
from tests.optim.cases import maker, parameters, set_grads
from tests.ranks import run_on_ranks

SHAPES = [(7, 5), (1, 4), (6,)]  # Uneven shards, an empty one, and even ones.
CASES = [
    ("adamw", torch.float32),
    ("lionw", torch.bfloat16),
    ("adalr", torch.float32),
    ("clip", torch.float32),
]
STEPS, SPIKE = 8, 5


def train(variant, dtype, place=lambda tensor: tensor, place_grad=None, **options):
    whole = parameters(SHAPES, dtype)
    params = [nn.Parameter(place(param.detach().clone())) for param in whole]
    optimizer = maker(variant)(params, **options)
    with (
        mock.patch.object(_adaptive, "DELAY", 2),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy,
    ):
        for step in range(STEPS):
            set_grads(whole, step, scale=1000 if step == SPIKE else 1)
            for param, source in zip(params, whole, strict=True):
                param.grad = (place_grad or place)(source.grad)
            optimizer.step()
    metrics = {}
    for index, param in enumerate(params):
        optimizer.report_per_parameter_metrics(param, str(index), metrics)
    if isinstance(params[0], DTensor):
        metrics = optimizer.dist_reduce_metrics(optimizer.pre_reduce_metrics(metrics))
    states = [{key: gathered(value) for key, value in optimizer.state[p].items()} for p in params]
    metrics = {name: float(value) for name, value in metrics.items()}
    return {
        "weights": list(map(gathered, params)),
        "states": states,
        "metrics": metrics,
        "reduces": spy.call_count,
    }


def gathered(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def flat_shard_norms(wrap):
    """With FSDP1 the first layer lies wholly on rank 0, and the last on rank 1."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))))
    optimizer = maker("clip")(model.parameters())
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    metrics = {}
    for index, param in enumerate(model.parameters()):
        optimizer.report_per_parameter_metrics(param, str(index), metrics)
    metrics = optimizer.dist_reduce_metrics(optimizer.pre_reduce_metrics(metrics))
    trackers = [optimizer.state.get(param, {}).get("grad_tracker") for param in model.parameters()]
    return trackers, {name: float(value) for name, value in metrics.items()}


def on_a_rank():
    mesh = init_device_mesh("cpu", (2,))

    def placed(placement):
        return lambda tensor: distribute_tensor(tensor, mesh, [placement])

    def in_halves(tensor):
        return DTensor.from_local(tensor / 2, mesh, [Partial()])

    results = {}
    for case in CASES:
        results[case, "replicated"] = train(*case)
        results[case, "partial gradients"] = train(*case, placed(Replicate()), in_halves, backend="fused")
        for backend in ("fused", "reference"):
            results[case, backend] = train(*case, placed(Shard(0)), backend=backend)
    results["FSDP1"] = flat_shard_norms(
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    )
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(on_a_rank)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("layout", ["replicated", "partial gradients", "fused", "reference"])
def test_two_ranks_equal_one_process(ranks, case, layout):
    alone = train(*case)
    for found in (rank[case, layout] for rank in ranks):
        torch.testing.assert_close(found["weights"], alone["weights"], rtol=1e-6, atol=1e-7)
        torch.testing.assert_close(found["states"], alone["states"], rtol=1e-5, atol=1e-6)
        if layout != "partial gradients":
            assert found["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)
        is_sharded = layout in ("fused", "reference")
        assert found["reduces"] == (STEPS if is_sharded and case[0] in ("adalr", "clip") else 0)


def test_the_adaptive_lions_see_the_spike_in_these_runs():
    assert all(SPIKE in state["outlier_timestamp"] for state in train("adalr", torch.float32)["states"])
    assert all(state["clipped_batches"] == 1 for state in train("clip", torch.float32)["states"])


def test_flat_shards_have_global_norms_though_ranks_hold_different_parameters(ranks):
    (first, middle, last), metrics = flat_shard_norms(lambda model: model)
    assert ranks[0]["FSDP1"][0] == [pytest.approx(first), pytest.approx(middle), None]
    assert ranks[1]["FSDP1"][0] == [None, pytest.approx(middle), pytest.approx(last)]
    assert [rank["FSDP1"][1] for rank in ranks] == [pytest.approx(metrics)] * 2
