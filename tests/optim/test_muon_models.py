"""decoupled_muon from a config: layouts of real models, checks, the step's controls, and checkpoints."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

from benchmarks.muon import exact_direction
from optfactory import build_optimizer, load_optimizer_state
from optfactory.optim import DecoupledMuon
from tests.models import fill_gradients, moved, weights
from tests.planning import refusal
from tests.runs import STEPS, Run, assert_equal, assert_same_weights, mixed_config, new_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
MOE = {**SMALL, "vocab_size": 32, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 1}


def config(*rules, **keys):
    rules = [{"optimizer": "decoupled_muon", **rule} for rule in rules or [{"role": "matrix"}]]
    return {"name": "decoupled_adamw", "lr": 0.1, "weight_decay": 0, "param_groups": rules, **keys}


def layouts(model):
    return json.loads(build_optimizer(model, config()).param_groups[-1]["param_layouts"])


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32)
    )


def updates(model, optimizer):
    before = weights(model)
    fill_gradients(model)
    optimizer.step()
    return {name: before[name] - param.detach() for name, param in model.named_parameters()}


def test_gpt2s_fused_attention_is_split_along_its_columns():
    model, name = gpt2().double(), "transformer.h.0.attn.c_attn.weight"
    found = updates(model, build_optimizer(model, config({"modules": "c_attn.weight", "split": 3})))[name]
    parts = [exact_direction(part) for part in model.get_parameter(name).grad.chunk(3, 1)]
    torch.testing.assert_close(found, 0.1 * 0.2 * 16**0.5 * torch.cat(parts, 1))
    assert list(layouts(model).values()) == ["in_out"] * 4


@pytest.mark.parametrize("inner", [8, 16, 24, 32])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("Mixtral", "experts_out_in"), ("GptOss", "experts_in_out"), ("Llama4Text", "experts_in_out")],
)
def test_fused_experts_are_read_in_the_order_that_their_model_stores_them(kind, layout, inner):
    model = transformers.AutoModel.from_config(
        getattr(transformers, f"{kind}Config")(**MOE, intermediate_size=inner, intermediate_size_mlp=8)
    )
    assert list(layouts(model).values()) == [layout] * 2


@pytest.mark.parametrize(("up", "layout"), [((4, 24, 8), "experts_out_in"), ((4, 8, 24), "experts_in_out")])
def test_the_router_tells_the_order_of_experts_without_a_gate(up, layout):
    experts = nn.Module()
    experts.w1, experts.w2 = nn.Parameter(torch.ones(up)), nn.Parameter(torch.ones(up).mT.contiguous())
    model = nn.ModuleDict({"router": nn.Linear(8, 4), "experts": experts})
    assert layouts(model) == {"experts.w1": layout, "experts.w2": layout}


@pytest.mark.parametrize(("stacked", "layout"), [((2,), "experts_out_in"), ((3, 2), "experts_parts_out_in")])
def test_each_matrix_that_a_linear_layer_stacks_is_its_own(stacked, layout):
    model = nn.ModuleDict({"w13": nn.Linear(8, 12, bias=False)})
    model.w13.weight = nn.Parameter(torch.zeros(*stacked, 12, 8, dtype=torch.float64))
    found = updates(model, build_optimizer(model, config({"modules": "w13"})))["w13.weight"]
    expected = torch.stack([exact_direction(matrix) for matrix in model.w13.weight.grad.flatten(0, -3)])
    torch.testing.assert_close(found, 0.1 * 0.2 * 12**0.5 * expected.view_as(found))
    assert [
        json.loads(g["param_layouts"])
        for g in build_optimizer(model, config({"modules": "w13"})).param_groups
    ] == [{"w13.weight": layout}]


def test_convolutions_of_any_dimension_are_flattened_along_their_outputs():
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
    model = nn.ModuleDict({kind.__name__: kind(3, 4, 2) for kind in kinds}).double()
    found = updates(model, build_optimizer(model, config({"ndim": "3-5"})))
    for name, layer in model.items():
        grad, update = (
            t.movedim(int(layer.transposed), 0).flatten(1)
            for t in (layer.weight.grad, found[f"{name}.weight"])
        )
        torch.testing.assert_close(update, 0.1 * 0.2 * grad.shape[1] ** 0.5 * exact_direction(grad))


def test_a_rules_layout_wins_over_the_models():
    model, name = gpt2().double(), "transformer.h.0.attn.c_attn.weight"
    rule = {"modules": "c_attn.weight", "split": [4, 12], "layout": "out_in"}
    found = updates(model, build_optimizer(model, config(rule)))[name]
    torch.testing.assert_close(
        found[:4], 0.02 * 48**0.5 * exact_direction(model.get_parameter(name).grad[:4])
    )


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"modules": "c_fc"}, ["param_groups[0]:", "mlp.c_fc.bias", "not a matrix", "role: matrix"]),
        (
            {"role": "matrix", "split": 3},
            ["[0].split:", "attn.c_proj.weight", "16 outputs", "mlp.c_fc.weight"],
        ),
        ({"modules": "c_attn.weight", "split": [8, 8]}, ["[0].split:", "48 outputs", "adds up to 16"]),
        ({"role": "matrix", "split": "half"}, ["[0].split:", "a list of sizes"]),
        ({"role": "matrix", "layout": "experts_out_in"}, ["[0].layout:", "needs 3 dimensions"]),
    ],
)
def test_a_shape_that_does_not_fit_is_refused_by_the_plan(rule, words):
    with torch.device("meta"):
        message = refusal(config(rule), gpt2())
    assert [word for word in words if word not in message] == []


def test_frozen_vectors_and_lazy_layers_are_taken():
    model = nn.Sequential(nn.LazyConv1d(6, 2), nn.LazyLinear(3))
    optimizer = build_optimizer(model, {"name": "decoupled_muon", "disable_grad": "bias", "split": 3})
    model(torch.randn(2, 4, 5)).square().sum().backward()
    before = weights(model)
    optimizer.step()
    assert type(optimizer) is DecoupledMuon
    assert moved(model, before) == {"0.weight", "1.weight"}


def test_clipping_in_the_block_is_clipping_before_the_step():
    ours = new_model(torch.float64)
    theirs = copy.deepcopy(ours)
    clipping, plain = build_optimizer(ours, config(clip_grad_norm=0.5)), build_optimizer(theirs, config())
    for step in range(3):
        for model in (ours, theirs):
            fill_gradients(model, step)
            model.output.weight.grad *= 10**step
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        clipping.step()
        plain.step()
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_layouts_follow_their_weights_when_a_warm_up_splits_the_group():
    def second_updates(warmup):
        stages = [{"name": "a", "steps": 1, "frozen_modules": "attn"}, {"name": "b", **warmup}]
        model = gpt2().double()
        optimizer = build_optimizer(model, config({"role": "matrix", "split": 2}, stages=stages))
        updates(model, optimizer)
        return updates(model, optimizer)

    full, warming = second_updates({}), second_updates({"warmup_steps": 4})
    torch.testing.assert_close(warming, {name: u / 4 if ".attn." in name else u for name, u in full.items()})


def test_the_monitor_reports_the_update_of_a_parameter_in_a_mixed_optimizer():
    model, name = gpt2(), "transformer.h.0.mlp.c_proj.weight"
    optimizer = build_optimizer(model, config({"role": "matrix", "split": 2}))
    update = updates(model, optimizer)[name]
    metrics = optimizer.report_per_parameter_metrics(model.get_parameter(name), "w", {})
    assert metrics.keys() == {f"l2_norm/{kind}/w" for kind in ("grad", "param", "update", "moment")}
    assert metrics["l2_norm/update/w"] == pytest.approx(update.norm().item(), rel=0.01)


def with_conv1d(dtype):
    model = new_model()
    for layer in model.layers:
        layer.attention["wq"] = transformers.pytorch_utils.Conv1D(8, 8)
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dcp", [None, {}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}])
def test_a_staged_run_resumes_bit_for_bit(dcp, dtype, tmp_path):
    def new_run():
        return Run(mixed_config("decoupled_muon", split=2), with_conv1d(dtype))

    run = new_run()
    for cut in (0, 3):
        if dcp is None:
            run = new_run().load(run.until(cut).save())
        else:
            run.until(cut).save_dcp(tmp_path / str(cut), **dcp)
            run = new_run().load_dcp(tmp_path / str(cut), **dcp)
    assert_same_weights(run.until(STEPS), new_run().until(STEPS))


@pytest.mark.parametrize(
    "load", [load_optimizer_state, lambda optimizer, saved: optimizer.load_state_dict(saved)]
)
def test_layouts_stay_the_live_models_when_a_checkpoint_has_other_names(load):
    cfg, model = config({"role": "matrix", "split": 2}), gpt2()
    optimizer = build_optimizer(model, cfg)
    updates(model, optimizer)
    wrapped = nn.ModuleDict({"model": copy.deepcopy(model)})
    resumed = build_optimizer(wrapped, cfg)
    load(resumed, copy.deepcopy(optimizer.state_dict()))
    assert_equal(updates(wrapped["model"], resumed), updates(model, optimizer))


@pytest.mark.composer
@pytest.mark.filterwarnings("ignore:::composer")
def test_composers_monitor_logs_muons_metrics():
    from composer import Trainer
    from composer.callbacks import OptimizerMonitor
    from composer.loggers import InMemoryLogger

    from examples.staged_task import rows
    from examples.train_composer import Model

    model, logger = Model(), InMemoryLogger()
    before = weights(model)
    trainer = Trainer(
        model=model,
        optimizers=build_optimizer(model, config()),
        train_dataloader=torch.utils.data.DataLoader(rows(), 4),
        max_duration="1ba",
        callbacks=[OptimizerMonitor(batch_log_interval=1)],
        loggers=[logger],
        progress_bar=False,
    )
    trainer.fit()
    trainer.close()
    name = "model.layers.0.mlp.0.weight"
    distance = (before[name] - model.get_parameter(name)).norm().item()
    assert logger.data[f"l2_norm/update/{name}"][0][1] == pytest.approx(distance, rel=0.01)
