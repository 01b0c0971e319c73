"""`step_in_backward` gives the ordinary loop's weights without holding the gradients, or is refused."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from optfactory import ConfigError, ConfigWarning, build_optimizer, plan_optimizer, set_stage, step_stats
from tests.models import Decoder, moved, weights
from tests.ranks import run_on_ranks
from tests.runs import STEPS, Run, assert_equal, assert_same_weights, batch, config, loss_of, mixed_config

EARLY = {"step_in_backward": True}
SGD = {"name": "sgd", "lr": 0.1}
ROWS = {"disable_grad": {"role": "embedding", "rows": "0-19"}}
MUON = {"param_groups": [{"role": "matrix", "optimizer": "decoupled_muon"}]}
CONFIGS = {
    "torch's": config() | ROWS,
    "torch's foreach": config(foreach=True),
    "one that does not follow lr": config("rprop"),
    "ours": config("decoupled_adamw") | ROWS,
    "int8": config("decoupled_adamw", state_dtype="int8") | ROWS,
    "reference": config("decoupled_adamw", state_dtype="int8", backend="reference"),
    "adaptive": config("clip_lion"),
    "mixed": mixed_config(momentum=0.9),
    "a count in the group": config("pytorch_optimizer.AdaBelief"),
}


def wide(dtype=torch.float32, tied=False):
    torch.manual_seed(0)
    return Decoder(depth=2, width=32, tied=tied).to(dtype)


def train(model, optimizer, steps, loss=loss_of):
    for step in range(steps):
        loss(model, batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def assert_as_in_the_ordinary_loop(model, cfg, loss=loss_of, steps=4):
    twin = copy.deepcopy(model)
    found = train(model, build_optimizer(model, cfg | EARLY), steps, loss)
    assert_equal(found, train(twin, build_optimizer(twin, cfg), steps, loss))


@pytest.mark.parametrize("name", CONFIGS)
def test_stages_rows_and_a_scheduler_give_the_same_bits(name):
    dtype = torch.bfloat16 if "state_dtype" in CONFIGS[name] else torch.float32
    early, ordinary = (Run(CONFIGS[name] | keys, wide(dtype)).until(STEPS) for keys in (EARLY, {}))
    assert_same_weights(early, ordinary)
    assert_equal(*(run.optimizer.state_dict()["state"] for run in (early, ordinary)))


@pytest.mark.parametrize(("before", "after"), [(EARLY, {}), ({}, EARLY), (EARLY, EARLY)])
def test_checkpoints_go_both_ways(before, after, tmp_path):
    cfg = CONFIGS["int8"]
    saved, expected = Run(cfg | before, wide()).until(3).save_dcp(tmp_path), Run(cfg, wide()).until(STEPS)
    assert_same_weights(Run(cfg | after, wide()).load(saved.save()).until(STEPS), expected)
    assert_same_weights(Run(cfg | after, wide()).load_dcp(tmp_path).until(STEPS), expected)


def test_muon_agrees_to_rounding():
    early, ordinary = (
        Run(config("decoupled_adamw") | MUON | keys, wide()).until(STEPS) for keys in (EARLY, {})
    )
    torch.testing.assert_close(weights(early.model), weights(ordinary.model), atol=2e-3, rtol=0)


def test_gradients_are_freed_during_backward_in_every_stage():
    run = Run(config() | EARLY, wide())
    for step in range(STEPS):
        before = weights(run.model)
        run.backward(step)
        assert all(param.grad is None for param in run.model.parameters())
        assert moved(run.model, before) == {n for n, p in run.model.named_parameters() if p.requires_grad}
        run.optimizer.step()


def test_the_monitor_measures_the_same():
    cfg = config("decoupled_adamw", monitor_every=STEPS) | ROWS
    early, ordinary = (step_stats(Run(cfg | keys, wide()).until(STEPS).optimizer) for keys in (EARLY, {}))
    assert early == pytest.approx(ordinary)
    assert early["update_norm/default"] > 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_tied_llama_under_activation_checkpointing(use_reentrant):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, vocab_size=32, tie_word_embeddings=True)
    )
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    cfg = {
        "name": "adamw",
        "state_dtype": "int8",
        "schedule": {"name": "cosine", "warmup": 1},
        "total_steps": 4,
    }
    assert_as_in_the_ordinary_loop(
        model.train(), cfg, lambda model, x: model(x, labels=x, use_cache=False).loss
    )


def through_segments(layers, use_reentrant):
    x = torch.ones(32, requires_grad=True)
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=use_reentrant)
    return x.sum()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_layer_that_several_checkpointed_segments_share(use_reentrant):
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, nn.Linear(32, 32), shared, nn.Linear(32, 32))
    assert_as_in_the_ordinary_loop(model, SGD, lambda model, _: through_segments(model, use_reentrant))


def test_a_layer_that_is_only_called_twice_needs_checkpointing_that_is_not_reentrant():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    calls = [0, 1, 2, 1, 2]
    assert_as_in_the_ordinary_loop(
        model, SGD, lambda model, _: through_segments([model[n] for n in calls], False)
    )
    optimizer = build_optimizer(model, SGD | EARLY)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(model, optimizer, 1, lambda model, _: through_segments([model[n] for n in calls], True))


def test_a_parameter_that_only_sometimes_gets_a_gradient():
    def loss(model, tokens):
        return model[int(tokens.sum()) % 2](model[2](torch.ones(32))).sum()

    model = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    assert_as_in_the_ordinary_loop(model, {"name": "adamw"}, loss, steps=6)


def test_sparse_gradients():
    model = nn.Embedding(32, 8, sparse=True)
    assert_as_in_the_ordinary_loop(model, {"name": "sparseadam"}, lambda model, x: model(x).square().sum())


def test_a_compiled_model():
    assert_as_in_the_ordinary_loop(
        wide(),
        {"name": "decoupled_adamw"},
        lambda model, x: loss_of(torch.compile(model, backend="aot_eager"), x),
        2,
    )


def test_a_backward_pass_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def whole_step(model, optimizer, tokens):
        loss_of(model, tokens).backward()
        assert model.output.weight.grad is None
        optimizer.step()

    model, twin = wide(), wide()
    optimizer = build_optimizer(model, SGD | EARLY)
    for step in range(2):
        whole_step(model, optimizer, batch(step))
    assert_equal(weights(model), train(twin, build_optimizer(twin, SGD), 2))


def test_a_lazy_module_joins_after_the_first_step():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 1))
    optimizer = build_optimizer(model, SGD | EARLY)
    for is_held in (True, False):
        model(torch.ones(3)).backward()
        assert (model[0].weight.grad is not None) == is_held
        optimizer.step()
        optimizer.zero_grad()


def test_a_closure_runs_inside_the_step():
    model, twin = wide(), wide()
    optimizer = build_optimizer(model, SGD | EARLY)
    for step in range(3):
        assert optimizer.step(lambda: loss_of(model, batch(step)).backward() or step) == step  # noqa: B023
    assert_equal(weights(model), train(twin, build_optimizer(twin, SGD), 3))


def test_a_second_backward_raises_before_a_weight_moves_twice():
    model = wide()
    optimizer = build_optimizer(model, SGD | EARLY)
    loss_of(model, batch(0)).backward()
    after_one = weights(model)
    with pytest.raises(RuntimeError, match=r"step_in_backward: .* got a second gradient before step\(\)"):
        loss_of(model, batch(1)).backward()
    assert not moved(model, after_one)
    optimizer.step()
    assert moved(model, after_one) == set()
    assert train(model, optimizer, 1).keys() == moved(model, after_one)


def test_step_finishes_a_backward_pass_that_raised_halfway():
    def run(keys):
        def fail(module, inputs):
            inputs[0].register_hook(lambda grad: 1 / 0)

        model = wide()
        optimizer = build_optimizer(model, {"name": "adamw"} | keys)
        with model.layers[1].register_forward_pre_hook(fail), pytest.raises(ZeroDivisionError):
            loss_of(model, batch(9)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return train(model, optimizer, 2)

    assert_equal(run(EARLY), run({}))


def test_a_rate_that_is_set_after_backward_draws_a_warning():
    model = wide()
    optimizer = build_optimizer(model, SGD | EARLY)
    loss_of(model, batch(0)).backward()
    optimizer.param_groups[0]["lr"] = 0.05
    with pytest.warns(ConfigWarning, match="Set it before backward"):
        optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.05


def test_what_the_program_does_to_the_groups_between_backward_and_step_holds():
    model, added = wide(), nn.Parameter(torch.zeros(2))
    optimizer = build_optimizer(model, SGD | EARLY)
    optimizer.param_groups[0]["losses"] = []
    (loss_of(model, batch(0)) + added.sum()).backward()
    optimizer.param_groups[0]["losses"].append(1.0)
    optimizer.add_param_group({"params": [added], "param_names": ["added"]})
    optimizer.step()
    assert optimizer.param_groups[0]["losses"] == [1.0]
    assert added.tolist() == pytest.approx([-0.1, -0.1])


def test_a_stage_cannot_be_set_between_backward_and_step():
    run = Run(config() | EARLY, wide())
    run.backward(0)
    with pytest.raises(ConfigError, match="Call it after step"):
        set_stage(run.optimizer, "full")
    run.optimizer.step()
    set_stage(run.optimizer, "full")


def test_the_audits_see_the_gradients_that_come_and_those_that_do_not():
    model = wide()
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1e-3} | EARLY)
    train(model, optimizer, 100)
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1e-3} | EARLY)
    with pytest.warns(ConfigWarning, match=r"trains layers.1, but no gradient"):
        train(model, optimizer, 100, lambda model, x: model.layers[0](model.tok_embeddings(x)).mean())
    optimizer = build_optimizer(model.bfloat16(), {"name": "adamw", "lr": 1e-5} | EARLY)
    with pytest.warns(ConfigWarning, match="rounding: stochastic"):
        train(model, optimizer, 1)


def test_a_deleted_optimizer_takes_its_hooks_with_it_at_once():
    model = wide()
    optimizer = build_optimizer(model, SGD | EARLY)
    train(model, optimizer, 1)
    gc.disable()
    try:
        del optimizer
        assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    finally:
        gc.enable()


def test_the_hooks_do_not_keep_a_model_alive():
    model = wide()
    model.optimizer = build_optimizer(model, SGD | EARLY)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("keys", [{}, EARLY])
def test_a_new_optimizer_takes_the_parameters_over_from_one_that_is_still_alive(keys):
    model, twin = wide(), wide()
    earlier = build_optimizer(model, {"name": "adamw"} | EARLY)
    assert_equal(
        train(model, build_optimizer(model, SGD | keys), 2), train(twin, build_optimizer(twin, SGD), 2)
    )
    assert not earlier.state


def test_a_pickled_run_goes_on_in_backward():
    run = Run(config() | EARLY, wide()).until(3)
    model, optimizer = pickle.loads(pickle.dumps((run.model, run.optimizer)))
    loss_of(model, batch(3)).backward()
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert_equal(weights(model), weights(run.until(4).model))


@pytest.mark.parametrize(
    "keys",
    [
        {"clip_grad_norm": 1},
        {"on_nonfinite": "skip"},
        {"skip_spikes": 6},
        {"name": "lbfgs"},
        {"name": "prodigyopt.Prodigy", "lr": 1},
        {"name": "pytorch_optimizer.Adai"},
    ],
    ids=str,
)
def test_what_needs_all_the_gradients_is_refused_in_the_plan(keys):
    model, subject = wide(), keys.get("name", next(iter(keys))).split(".")[-1]
    for call in (plan_optimizer, build_optimizer):
        with pytest.raises(ConfigError, match=f"{subject}: .* step_in_backward frees"):
            call(model, SGD | keys | EARLY)
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


def test_a_conflict_names_its_line(write):
    with pytest.raises(ConfigError, match=r"train.yaml:3: clip_grad_norm: it needs"):
        plan_optimizer(wide(), write("name: sgd\nstep_in_backward: true\nclip_grad_norm: 1"))


def test_accelerates_accumulation_is_refused_before_a_weight_moves():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    model, accelerator = wide(), Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        before, _ = weights(model), accelerator.prepare(build_optimizer(model, SGD | EARLY))
        with pytest.raises(RuntimeError, match="Accelerate has gradient_accumulation_steps=2"):
            accelerator.backward(loss_of(model, batch(0)))
    finally:
        GradientState._reset_state()
        AcceleratorState._reset_state(reset_partial_state=True)
    assert not moved(model, before)


def test_a_pipelines_part_is_refused():
    with pytest.raises(ConfigError, match="step_in_backward: a pipeline"):
        build_optimizer(wide(), SGD | EARLY, whole=wide())


def test_false_is_the_ordinary_loop():
    build_optimizer(wide(), SGD | {"step_in_backward": False, "clip_grad_norm": 1})


def test_a_grad_scaler_is_refused_before_a_weight_moves():
    model = wide()
    before, optimizer = weights(model), build_optimizer(model, SGD | EARLY)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="step_in_backward: a GradScaler"):
        scaler.scale(loss_of(model, batch(0))).backward()
    assert not moved(model, before)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    optimizer.zero_grad()
    scaler.scale(loss_of(model, batch(0))).backward()
    scaler.step(optimizer)
    assert moved(model, before) == before.keys()


def most_held_under_fsdp2(keys):
    """In bytes. The gradients of one layer share a storage, which any one of them keeps."""
    model, held = Decoder(depth=12, width=32), []
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    params, optimizer = list(model.parameters()), build_optimizer(model, SGD | keys)

    def note(_):
        storages = {p.grad.to_local().untyped_storage() for p in params if p.grad is not None}
        held.append(sum(storage.nbytes() for storage in storages))

    for layer in model.layers:
        layer.ln_2.weight.register_post_accumulate_grad_hook(note)
    loss_of(model, batch(0)).backward()
    optimizer.step()
    return max(held)


def on_two_ranks():
    rows = slice(dist.get_rank(), None, 2)
    for cfg in (CONFIGS["torch's"], CONFIGS["int8"] | {"monitor_every": 1}, config("decoupled_adamw") | MUON):
        runs = []
        for keys in (EARLY, {}):
            model = wide()
            for unit in (*model.layers, model):
                fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
            runs.append(Run(cfg | keys, model, rows).until(STEPS))
        shards = ([param.to_local() for param in run.model.parameters()] for run in runs)
        torch.testing.assert_close(*shards, atol=2e-3 if "decoupled_muon" in str(cfg) else 0, rtol=0)
        assert step_stats(runs[0].optimizer) == pytest.approx(step_stats(runs[1].optimizer))
        runs[0].backward(STEPS)
        assert all(param.grad is None for param in runs[0].model.parameters())

    assert most_held_under_fsdp2(EARLY) < most_held_under_fsdp2({}) / 3

    model = wide()
    before, optimizer = weights(model), build_optimizer(model, SGD | EARLY)
    with pytest.raises(RuntimeError, match="step_in_backward: DDP"):
        train(DistributedDataParallel(model), optimizer, 1)
    assert not moved(model, before)


def test_fsdp2_gives_the_same_weights_and_ddp_is_refused():
    run_on_ranks(on_two_ranks)
