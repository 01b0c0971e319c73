"""Clipping, skipping and monitoring, and the whole recipe against a loop written by hand."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from optfactory import all_stages_trainable, build_optimizer, step_stats
from tests.models import fill_gradients, weights
from tests.optim.conftest import device  # noqa: F401
from tests.ranks import run_on_ranks
from tests.runs import (
    Run,
    assert_equal,
    assert_same_weights,
    batch,
    loss_of,
    new_model,
    snapshot,
    whole_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

MIXED = {
    "name": "decoupled_adamw",
    "weight_decay": 0,
    "param_groups": [{"role": "matrix", "optimizer": "sgd"}],
}
ALGORITHMS = [
    *({"name": name} for name in ("sgd", "adamw", "decoupled_adamw", "clip_lion", "optimi.AdamW")),
    {"name": "decoupled_sgdw", "momentum": 0.5, "nesterov": True, "backend": "reference"},
    {"name": "decoupled_sgdw", "momentum": 0.5, "backend": "fused"},
    MIXED,
]
EVERYTHING = {
    "lr": 0.01,
    "total_steps": 9,
    "schedule": {"name": "wsd", "warmup": 2, "decay": "30%", "floor": 0.1},
    "clip_grad_norm": 0.3,
    "on_nonfinite": "skip",
    "monitor_every": 2,
    "param_groups": [{"name": "table", "role": "embedding", "schedule": {"name": "cosine", "warmup": 1}}],
    "stages": [
        {"name": "probe", "steps": 2, "train_only": "output", "lr_scale": 3},
        {"name": "tune", "unfreeze_every": 2, "warmup_steps": 2, "schedule": "cosine"},
    ],
}
BAD_BATCH, END = 4, 10


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda block: block["name"])
@pytest.mark.parametrize("has_closure", [False, True])
def test_the_whole_recipe_equals_a_loop_with_lambda_lr_and_clip_grad_norm(algorithm, has_closure, device):  # noqa: F811
    model, twin = new_model().to(device), new_model().to(device)
    block = algorithm | {"lr": 0.05} | ({"eps": 1e-3} if "adam" in algorithm["name"].lower() else {})
    ours = build_optimizer(
        model, block | {"schedule": {"name": "linear", "warmup": 2}, "clip_grad_norm": 0.4}, total_steps=6
    )
    plain = build_optimizer(twin, block)
    scheduler = torch.optim.lr_scheduler.LambdaLR(plain, lambda k: (k + 1) / 2 if k < 2 else 1 - (k - 2) / 4)
    for step in range(6):

        def backward(net=model, step=step):
            net.zero_grad()
            (loss_of(net, batch(step).to(device)) / (1 + 9 * (step == 3))).backward()

        ours.step(backward) if has_closure else (backward(), ours.step())
        backward(twin)
        assert (nn.utils.clip_grad_norm_(twin.parameters(), 0.4) > 0.4) == (step != 3)
        plain.step()
        scheduler.step()
    torch.testing.assert_close(weights(model), weights(twin))


def test_our_optimizers_leave_the_gradients_as_they_are():
    model = new_model()
    optimizer = build_optimizer(model, MIXED | {"clip_grad_norm": 0.1})
    fill_gradients(model)
    ours, torchs = model.norm.weight.grad.clone(), model.layers[0].mlp[0].weight.grad.clone()
    optimizer.step()
    assert torch.equal(model.norm.weight.grad, ours)
    assert model.layers[0].mlp[0].weight.grad.norm() < 0.1 * torchs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_the_norm_covers_any_gradient(dtype):
    model = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in (3, 10_000, (2, 2), 1))
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, "clip_grad_norm": 1, "monitor_every": 1})
    model[0].grad, model[1].grad = torch.ones_like(model[0]), torch.ones_like(model[1])
    model[2].grad = torch.ones_like(model[2]).to_sparse()
    optimizer.step()
    assert step_stats(optimizer)["grad_norm"] == pytest.approx(math.sqrt(10_007))
    assert step_stats(optimizer)["update_norm/default"] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(
    "block", [{"name": "sgd", "fused": True}, {"name": "sgd"}, {"name": "decoupled_sgdw"}]
)
def test_under_grad_scaler_the_true_norm_is_clipped_and_an_overflow_is_no_error(block):
    model, twin = new_model(), new_model()
    block = block | {
        "lr": 0.1,
        "clip_grad_norm": 0.2,
        "on_nonfinite": "error",
        "schedule": "linear",
        "total_steps": 4,
    }
    optimizer, plain, scaler = (
        build_optimizer(model, block),
        build_optimizer(twin, block),
        torch.amp.GradScaler("cpu"),
    )
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch(0)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    for _ in range(2):
        plain.zero_grad()
        loss_of(twin, batch(0)).backward()
        plain.step()
    torch.testing.assert_close(weights(model), weights(twin))


def spoil(model):
    fill_gradients(model)
    model.output.weight.grad[0, 0] = math.nan
    return 7.0


def test_an_error_names_the_parameter_and_changes_nothing():
    run = Run({"name": "adamw", "on_nonfinite": "error"}).until(1)
    before = snapshot(run)
    spoil(run.model)
    with pytest.raises(RuntimeError, match=r"in step 2 the gradients of output\.weight are not finite"):
        run.optimizer.step()
    assert snapshot(run) == before


def test_skips_are_counted_and_a_hundred_in_a_row_are_an_error():
    model = new_model()
    optimizer = build_optimizer(model, {"name": "adamw", "on_nonfinite": "skip"})
    for _ in range(2):
        fill_gradients(model)
        optimizer.step()
        assert [optimizer.step(lambda: spoil(model)) for _ in range(99)] == [7] * 99
    assert step_stats(optimizer) == {"skipped_steps": 198}
    with pytest.raises(RuntimeError, match="100 steps in a row"):
        optimizer.step()
    assert optimizer.state[model.output.weight]["step"] == 2


@pytest.mark.parametrize("name", ["adamw", "decoupled_lionw"])
def test_stats_are_those_of_every_nth_step(name):
    model = new_model()
    optimizer = build_optimizer(model, EVERYTHING | {"name": name, "monitor_every": 3})
    for step in range(4):
        assert bool(step_stats(optimizer)) == (step == 3)
        fill_gradients(model, step)
        if step == 2:
            before, rate = weights(model), optimizer.param_groups[0]["lr"]
            grad_norm = nn.utils.get_total_norm(
                [p.grad for p in model.parameters() if p.requires_grad]
            ).item()
        optimizer.step()
        if step == 2:
            after = weights(model)
    table = after.pop("tok_embeddings.weight")
    assert step_stats(optimizer) == pytest.approx(
        {
            "step": 3,
            "stage": 1,
            "skipped_steps": 0,
            "grad_norm": grad_norm,
            "lr/default": rate,
            "lr/table": 0.01 * (1 + math.cos(math.pi / 8)) / 2,
            "grad_norm/default": grad_norm,
            "grad_norm/table": 0,
            "param_norm/default": nn.utils.get_total_norm(after.values()).item(),
            "param_norm/table": table.norm().item(),
            "update_norm/default": nn.utils.get_total_norm(
                [after[key] - before[key] for key in after]
            ).item(),
            "update_norm/table": 0,
        },
        rel=1e-5,
    )


class Recipe(Run):
    """A run with no scheduler, and one bad batch."""

    def __init__(self, cfg, model=None, rows=slice(None), wrap=None):
        self.model, self.rows = new_model() if model is None else model, rows
        self.optimizer = build_optimizer(self.model, cfg)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD([torch.ones(1)]), lambda _: 1)
        self.scheduler.optimizer.step()
        if wrap:
            with all_stages_trainable(self.optimizer):
                self.model = wrap(self.model)

    def backward(self, step):
        super().backward(step)
        if step == BAD_BATCH and not (dist.is_initialized() and dist.get_rank()):
            grad = getattr(self.model, "module", self.model).output.weight.grad
            getattr(grad, "_local_tensor", grad)[0, 0] = math.inf


@pytest.mark.parametrize(
    "algorithm", [{"name": "adamw"}, {"name": "decoupled_lionw"}, MIXED], ids=["adamw", "lionw", "mixed"]
)
@pytest.mark.parametrize(
    "through", ["torch.save", *(pytest.param(way, marks=pytest.mark.sweep) for way in ("dcp", "flat dcp"))]
)
def test_with_all_keys_on_every_cut_resumes_bit_for_bit(algorithm, through, tmp_path):
    cfg = (
        EVERYTHING
        | algorithm
        | {"param_groups": [*EVERYTHING["param_groups"], *algorithm.get("param_groups", ())]}
    )
    unbroken, run = Recipe(cfg).until(END), Recipe(cfg)
    options = {"flatten_optimizer_state_dict": through == "flat dcp"}
    for step in range(END):
        if through == "torch.save":
            run = Recipe(cfg).load(run.save())
        else:
            run.save_dcp(tmp_path / str(step), **options)
            run = Recipe(cfg).load_dcp(tmp_path / str(step), **options)
        run.until(step + 1)
    assert_same_weights(run, unbroken)
    assert snapshot(run) == snapshot(unbroken)
    assert step_stats(run.optimizer)["skipped_steps"] == 1


def outcome(run):
    return whole_weights(run.until(END).model), step_stats(run.optimizer)


def in_parallel(cfg):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, rows = init_device_mesh("cpu", (2,)), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    replicated, sharded, split = (new_model(torch.float64) for _ in range(3))
    for module in (*sharded.layers, sharded):
        fully_shard(module, mesh=mesh)
    for layer in split.layers:
        parallelize_module(layer.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    ddp = Recipe(
        cfg,
        replicated,
        rows,
        lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    )
    return [outcome(run) for run in (ddp, Recipe(cfg, sharded, rows), Recipe(cfg, split))]


CONFIGS = [EVERYTHING | {"name": "decoupled_sgdw", "lr": 0.1}, EVERYTHING | {"name": "sgd", "lr": 0.1}]


def all_in_parallel():
    return [in_parallel(cfg) for cfg in CONFIGS]


def test_ddp_fsdp_and_tensor_parallelism_give_the_weights_and_stats_of_one_process():
    first, second = run_on_ranks(all_in_parallel)
    assert_equal(first, second)
    for cfg, found in zip(CONFIGS, first, strict=True):
        expected = outcome(Recipe(cfg, new_model(torch.float64)))
        assert expected[1]["skipped_steps"] == 1
        torch.testing.assert_close(found, [expected] * 3)
