"""DeepSpeed on two CPU ranks, bare and through transformers. Each test starts its ranks once, since that is slow."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from examples.staged_task import BATCH, CONFIG, CUT, STEPS, loss_of, new_model, rows
from optfactory import ConfigError, ConfigWarning, build_optimizer, plan_optimizer
from tests.integrations.trainers import (
    RECIPE,
    as_launched,
    assert_close,
    plain_loop,
    plain_recipe,
    weights_of,
)
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.deepspeed

BLOCK = {
    "name": "decoupled_adamw",
    "lr": 3e-3,
    "eps": 1e-6,
    "weight_decay": 1e-4,
    "frozen_modules": "layers.0.mlp",
    "param_groups": [
        {"name": "vectors", "ndim": 1, "weight_decay": 0},
        {"name": "head", "role": "head", "optimizer": "sgd", "lr": 0.1, "weight_decay": 0},
    ],
}
FROZEN_GROUP = {
    "name": "adamw",
    "lr": 3e-3,
    "eps": 1e-6,
    "disable_grad": {"role": "norm"},
    "param_groups": [{"role": "norm", "weight_decay": 0}, {"role": "embedding", "lr_scale": 0.5}],
}
MUON = {"name": "adamw", "weight_decay": 0, "param_groups": [{"role": "matrix", "optimizer": "muon"}]}
OUR_MUON = {"name": "decoupled_adamw", "param_groups": [{"role": "matrix", "optimizer": "decoupled_muon"}]}
STAGES = {"name": "adamw", "stages": [{"steps": 1, "frozen_modules": "output"}, {}]}
ALL_FROZEN = "ignore:.*frozen:optfactory.ConfigWarning"


def linear(optimizer):
    return LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def start():
    as_launched()
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its shared-memory collectives would be compiled first. Without them it uses gloo's.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    return deepspeed


def zero(stage, zero_options=(), **sections):
    return {
        "train_micro_batch_size_per_gpu": BATCH // 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, **dict(zero_options)}
        | ({"allgather_bucket_size": 10_000} if stage < 3 else {"stage3_prefetch_bucket_size": 10_000}),
        **sections,
    }


def gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [weight.clone() for weight in weights_of(model)]


def engine_for(cfg, config, schedule=linear):
    model = new_model()
    optimizer = build_optimizer(model, cfg)
    config = config | {"zero_allow_untested_optimizer": True}
    scheduler = schedule and schedule(optimizer)
    return start().initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(loss_of(engine, rows().split(BATCH)[step][dist.get_rank() :: 2]))
        engine.step()
    return gathered(engine.module)


def bare(folder):
    found = {}
    for stage in (1, 2, 3):
        engine = engine_for(BLOCK, zero(stage))
        train(engine, range(CUT))
        engine.save_checkpoint(folder / str(stage))
        unbroken = train(engine, range(CUT, STEPS))
        engine = engine_for(BLOCK, zero(stage))
        engine.load_checkpoint(folder / str(stage))
        found[stage] = unbroken, train(engine, range(CUT, STEPS))

        for cfg, words in [
            (STAGES, "stages: DeepSpeed settles once"),
            (MUON, "muon: it needs whole tensors"),
            (OUR_MUON, "decoupled_muon: it needs whole tensors"),
            (BLOCK | {"clip_grad_norm": 1}, "clip_grad_norm: DeepSpeed clips"),
            (
                BLOCK | {"schedule": "inverse_sqrt"},
                r"schedule: DeepSpeed may call step\(\) once for each piece",
            ),
        ]:
            engine = engine_for(cfg, zero(stage))
            with pytest.raises(ConfigError, match=words):
                train(engine, [0])
            torch.testing.assert_close(gathered(engine.module), weights_of(new_model()), rtol=0, atol=0)

    for stage in (0, 2):
        engine = engine_for(BLOCK | {"step_in_backward": True}, zero(stage))
        with pytest.raises(ConfigError, match="step_in_backward: DeepSpeed takes the gradients"):
            train(engine, [0])
        torch.testing.assert_close(weights_of(engine.module), weights_of(new_model()), rtol=0, atol=0)

    for name in ("decoupled_adamw", "decoupled_sgdw"):
        cfg = {"name": name, "lr": 1e-3} | ({"momentum": 0.9} if "sgd" in name else {"eps": 1e-6})
        weights = train(engine_for(cfg | {"state_dtype": "int8"}, zero(2)), range(STEPS))
        torch.testing.assert_close(weights, plain_loop(linear, cfg=cfg), rtol=0, atol=3e-4)

    absolute = {"type": "WarmupLR", "params": {"warmup_max_lr": 5e-5, "warmup_num_steps": 2}}
    with pytest.warns(ConfigWarning, match=r"scheduler section .* \[5e-05, .* \(default 0\.003"):
        train(engine_for(BLOCK, zero(2, scheduler=absolute), None), [0])
    return found, train(engine_for(FROZEN_GROUP | {"drop_frozen": True}, zero(2)), range(STEPS))


@pytest.mark.filterwarnings(ALL_FROZEN)
def test_bare_deepspeed_equals_the_plain_loop_and_resumes_or_is_refused(tmp_path):
    (found, dropped), other_rank = run_on_ranks(bare, tmp_path)
    torch.testing.assert_close(other_rank, (found, dropped), rtol=0, atol=0)
    for unbroken, resumed in found.values():
        assert_close(unbroken, plain_loop(linear, cfg=BLOCK))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_close(dropped, plain_loop(linear, cfg=FROZEN_GROUP))


def trainer_for(cfg, config, folder):
    from accelerate.state import AcceleratorState, PartialState
    from transformers import Trainer, TrainingArguments

    from examples.train_transformers import Model
    from optfactory.integrations.transformers import configure_optimizer

    AcceleratorState._reset_state(reset_partial_state=True)  # A process is meant to have one config.
    options = {"per_device_train_batch_size": BATCH // 2, "max_steps": STEPS, "save_steps": CUT}
    options |= {"train_sampling_strategy": "sequential", "max_grad_norm": 0, "ddp_backend": "gloo"}
    args = TrainingArguments(str(folder), deepspeed=config, report_to="none", disable_tqdm=True, **options)
    # With DeepSpeed and no GPU, Accelerate takes each rank for the only one.
    vars(PartialState()).update(
        num_processes=2, process_index=dist.get_rank(), local_process_index=dist.get_rank()
    )
    trainer = Trainer(Model(), args, train_dataset=[{"input_ids": row} for row in rows()])
    configure_optimizer(trainer, cfg)
    return trainer


def through_transformers(folder):
    def trained(cfg, config, resume=None):
        trainer = trainer_for(cfg, config, folder)
        trainer.train(resume)
        assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
        assert trainer.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]
        return gathered(trainer.model)

    deepspeed, saved = start(), str(folder / f"checkpoint-{CUT}")
    found = {stage: (trained(BLOCK, zero(stage)), trained(BLOCK, zero(stage), saved)) for stage in (1, 2, 3)}
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    frozen = trained(FROZEN_GROUP, zero(2)), trained(FROZEN_GROUP, zero(2, offload))
    recipes = [trained(RECIPE, zero(stage)) for stage in (0, 1, 2, 3)] + [trained(RECIPE, zero(3), saved)]
    auto = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    for cfg, config, words in [
        (BLOCK, zero(2, optimizer={"type": "AdamW"}), "DeepSpeed config: optimizer: .* would go unused"),
        (BLOCK, zero(2, scheduler=auto), "DeepSpeed config: scheduler: it would put its own rates"),
        (BLOCK, zero(2, offload, zero_force_ds_cpu_optimizer=True), "DeepSpeed's Adam in place"),
        (CONFIG, zero(2), "stages: DeepSpeed settles once"),
        (MUON, zero(3), "muon: it needs whole tensors"),
        (RECIPE | {"monitor_every": 2}, zero(2), "monitor_every: DeepSpeed may call"),
        ({"name": "adagrad"}, zero(1), "Adagrad that optfactory did not build"),
    ]:
        with pytest.raises(ConfigError, match=words):
            trained(cfg, config)
    return found, frozen, recipes


@pytest.mark.filterwarnings(ALL_FROZEN)
def test_deepspeed_through_transformers_equals_the_plain_loop_and_resumes_or_is_refused(tmp_path):
    (found, frozen, recipes), other_rank = run_on_ranks(through_transformers, tmp_path)
    torch.testing.assert_close(other_rank, (found, frozen, recipes), rtol=0, atol=0)
    assert_close(recipes, [plain_recipe(RECIPE)[0]] * 5)
    for unbroken, resumed in found.values():
        assert_close(unbroken, plain_loop(linear, cfg=BLOCK))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_close(frozen, [plain_loop(linear, cfg=FROZEN_GROUP)] * 2)


def plans_with_and_without_zero_init():
    from transformers import LlamaConfig, LlamaForCausalLM

    def plan():
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
        rules = [{"ndim": 1, "weight_decay": 0}, {"role": "matrix", "lr_scale": 2}]
        groups = plan_optimizer(model, {"name": "adamw", "param_groups": rules}).groups
        return model.lm_head.weight.numel(), [group.param_names for group in groups]

    whole = plan()
    with start().zero.Init(config_dict_or_path=zero(3)):
        return whole, plan()


def test_under_zero_init_selectors_see_the_whole_shapes():
    (_, whole), (elements, partitioned) = run_on_ranks(plans_with_and_without_zero_init)[0]
    assert elements == 0
    assert partitioned == whole
    assert list(map(len, partitioned)) == [2, 5, 14]
