"""Each block in yamls/published gives every parameter the options that its project would, step by step.

A reference takes the model and an array of steps, counted from 0. It returns a function from a parameter's name
and tensor to its options, each a constant or an array over those steps. transformers', mmdetection's and
Megatron's run the project's installed scheduler. The others are formulas, from the sources that the blocks name.
"""

import ast
import copy
import importlib.metadata
import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from optfactory import build_optimizer, load_config, plan_optimizer
from optfactory._driver.methods import driven
from optfactory._timeline.progress import Progress
from tests.models import fill_gradients, moved, weights

pytestmark = pytest.mark.sweep

PUBLISHED = Path(__file__).parents[1] / "yamls" / "published"
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EPOCH = 700


# Tiny models of each kind.


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


def olmo():
    return transformers.Olmo3ForCausalLM(transformers.Olmo3Config(**TEXT))


def gpt():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2))


def modernbert():
    config = transformers.ModernBertConfig(**TEXT, cls_token_id=3, sep_token_id=4)
    return transformers.ModernBertForMaskedLM(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetModel(config)


def clip():
    vision = {**SMALL, "image_size": 8, "patch_size": 4}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=vision))


def module(**members):
    """A module with these children and parameters. It stands in for a model that is never run."""
    made = nn.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made


def ones(*shape):
    return nn.Parameter(torch.ones(shape))


def nanochat_gpt():
    def matrices(**shapes):
        return module(**{name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

    blocks = nn.ModuleList(
        module(attn=matrices(c_q=(8, 8), ve_gate=(4, 2)), mlp=matrices(c_fc=(8, 32), c_proj=(32, 8)))
        for _ in range(2)
    )
    return module(
        transformer=module(wte=nn.Embedding(32, 8), h=blocks),
        lm_head=nn.Linear(8, 32, bias=False),
        value_embeds=nn.ModuleDict({"1": nn.Embedding(32, 8)}),
        smear_gate=nn.Linear(4, 1, bias=False),
        **{name: ones(2) for name in ("resid_lambdas", "x0_lambdas")},
        **{name: ones(1) for name in ("smear_lambda", "backout_lambda")},
    )


def dinov2_student():
    """Four blocks in two chunks. A chunk is padded in front, so that a block keeps its number."""

    def block():
        return module(
            norm1=nn.LayerNorm(8),
            attn=module(qkv=nn.Linear(8, 24), proj=nn.Linear(8, 8)),
            ls1=module(gamma=ones(8)),
            mlp=module(fc1=nn.Linear(8, 32), fc2=nn.Linear(32, 8)),
        )

    chunks = (nn.ModuleList([nn.Identity()] * start + [block(), block()]) for start in (0, 2))
    backbone = module(
        cls_token=ones(1, 1, 8),
        pos_embed=ones(1, 5, 8),
        mask_token=ones(1, 8),
        patch_embed=module(proj=nn.Conv2d(3, 8, 4, 4)),
        blocks=nn.ModuleList(chunks),
        norm=nn.LayerNorm(8),
    )
    head = module(
        mlp=nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)),
        last_layer=module(weight_g=ones(32, 1), weight_v=ones(32, 4)),
    )
    return nn.ModuleDict({"backbone": backbone, "dino_head": head})


# The references.


def cosine(start, end, progress):
    return end + (start - end) * (1 + np.cos(np.pi * np.clip(progress, 0, 1))) / 2


def adam(lr, weight_decay, betas=(0.9, 0.95), eps=1e-8):
    return {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}


def torchtitan(model, steps):
    lr = 3e-4 * np.minimum((steps + 1) / 200, np.minimum(1, (1000 - steps) / 800))
    return lambda name, param: adam(lr, 0.1)


def olmo3(model, steps):
    count, total = steps + 1, math.ceil(5e12 / (512 * 8192))
    lr = np.where(count < 2000, 3e-4 * count / 2000, cosine(3e-4, 3e-5, (count - 2000) / (total - 2000)))
    return lambda name, param: adam(lr, 0 if name == "model.embed_tokens.weight" else 0.1)


def megatron_scheduler():
    """The class alone, since importing megatron.core changes which globals `torch.load` accepts."""
    installed = importlib.metadata.distribution("megatron-core")
    path = Path(installed.locate_file("megatron/core/optimizer_param_scheduler.py"))
    source = ast.parse(path.read_text(encoding="utf-8"))
    source.body = [node for node in source.body if "megatron" not in getattr(node, "module", "")]
    scope = {"__name__": "megatron_oracle", "log_single_rank": lambda *args: None}
    exec(compile(source, path, "exec"), scope)
    return scope["OptimizerParamScheduler"]


def megatron(model, steps):
    batch, group, rates = 1536, {}, []
    scheduler = megatron_scheduler()(
        SimpleNamespace(param_groups=[group]),
        init_lr=0.0,
        max_lr=6e-5,
        min_lr=6e-6,
        lr_warmup_steps=0.001 * 430_000 * batch,
        lr_decay_steps=430_000 * batch,
        lr_decay_style="cosine",
        start_wd=0.1,
        end_wd=0.1,
        wd_incr_steps=500_000 * batch,
        wd_incr_style="constant",
    )
    for gap in np.diff(steps, prepend=0).tolist():
        scheduler.step(gap * batch)
        rates.append(group["lr"])
    return lambda name, param: adam(
        rates, 0 if param.ndim == 1 or name.endswith(".bias") else group["weight_decay"]
    )


def nanotron(model, steps):
    lr = np.where(steps <= 2, 3e-4 * steps / 2, cosine(3e-4, 1e-5, (steps - 2) / 13))
    return lambda name, param: adam(lr, 0.01)


def litgpt(model, steps):
    total = 3 * 10**12 // (512 * 2048)
    lr = np.where(steps < 2000, 4e-4 * steps / 2000, cosine(4e-4, 4e-5, (steps - 2000) / (total - 2000)))
    return lambda name, param: adam(lr, 0.1)


def modernbert_decay(model, steps):
    lr = 3e-4 * (0.001 + 0.999 * (1 - np.sqrt(steps * 4e6 / 50e9)))
    shared = {"lr": lr, "beta1": 0.9, "beta2": 0.98, "eps": 1e-6, "decouple_lr": True, "max_lr": 3e-4}
    return lambda name, param: {
        **shared,
        "weight_decay": 0 if param.ndim <= 1 or name.endswith(".bias") else 1e-5,
    }


def nanochat(model, steps):
    blocks, gates, head = 12 * 12 * 768**2, 6 * 12 * 6, 32_768 * 768
    total = 12 * (blocks + gates + head) // 2**19
    left = np.minimum(1, (total - steps) / round(0.65 * total))
    factor = np.where(steps < 40, (steps + 1) / 40, 0.05 + 0.95 * left)
    muon = {
        "lr": 0.02 * factor,
        "momentum": np.where(steps < 400, 0.85 + 0.12 * steps / 400, 0.9 + 0.07 * left),
        "coupled_decay": cosine(0.28, 0, steps / total),
        "nesterov": True,
        "ns_steps": 5,
    }
    by_prefix = {
        "transformer.h.": muon,
        "lm_head.": adam(0.008 * factor, 0.01, (0.8, 0.96), 1e-10),
        "transformer.wte.": adam(0.3 * factor, 0.001, (0.8, 0.995), 1e-10),
        "value_embeds.": adam(0.3 / 2 * factor, 0.01, (0.8, 0.995), 1e-10),
        "resid_lambdas": adam(0.5 / 100 * factor, 0.05, (0.8, 0.95), 1e-10),
        "x0_lambdas": adam(0.5 * factor, 0, (0.96, 0.95), 1e-10),
        ("smear_", "backout_"): adam(0.2 * factor, 0, (0.8, 0.95), 1e-10),
    }
    return lambda name, param: next(own for prefix, own in by_prefix.items() if name.startswith(prefix))


def dinov2(model, steps):
    peak, warmup, total = 0.004 * math.sqrt(64 * 32 / 1024), 10 * 1250, 100 * 1250
    lr = np.where(
        steps < warmup, peak * steps / (warmup - 1), cosine(peak, 1e-6, (steps - warmup) / (total - warmup))
    )
    decay = cosine(0.04, 0.4, steps / total)

    def options(name, param):
        if name.startswith("backbone.blocks."):
            scale = 0.9 ** (4 - int(name.split(".")[3]))
        elif "_embed" in name or "_token" in name:
            scale = 0.9**5 * (0.2 if "patch_embed" in name else 1)
        else:
            scale = steps >= 1250 if "last_layer" in name else 1
        is_spared = name.endswith(".bias") or "norm" in name or "gamma" in name
        return adam(lr * scale, 0 if is_spared else decay, (0.9, 0.999))

    return options


def mmdetection(model, steps):
    from mmengine.optim import LinearLR, MultiStepLR

    optimizer, rates = torch.optim.SGD([ones(1)], lr=0.02), []
    warmup = LinearLR(optimizer, start_factor=0.001, by_epoch=False, begin=0, end=500)
    drops = MultiStepLR(optimizer, begin=0, end=12, by_epoch=True, milestones=[8, 11], gamma=0.1)
    optimizer.step()  # The schedulers warn if they step first.
    for _ in range(12):
        for _ in range(EPOCH):
            rates.append(optimizer.param_groups[0]["lr"])
            warmup.step()
        drops.step()
    return lambda name, param: {"lr": np.array(rates)[steps], "momentum": 0.9, "weight_decay": 1e-4}


def open_clip(model, steps):
    progress = (steps - 10_000) / (32 * EPOCH - 10_000)
    lr = np.where(steps < 10_000, 5e-4 * (steps + 1) / 10_000, cosine(5e-4, 0, progress))

    def options(name, param):
        is_spared = param.ndim < 2 or any(word in name for word in ("bn", "ln", "bias", "logit_scale"))
        return adam(lr, 0 if is_spared else 0.2, (0.9, 0.98), 1e-6)

    return options


def trainer_default(model, steps):
    model, rates = copy.deepcopy(model), []
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True))
    total = int(trainer.args.num_train_epochs * EPOCH)
    trainer.create_optimizer_and_scheduler(total)
    trainer.optimizer.step()  # The scheduler warns if it steps first.
    for _ in range(total):
        rates.append(trainer.lr_scheduler.get_last_lr()[0])
        trainer.lr_scheduler.step()
    groups = {param: group for group in trainer.optimizer.param_groups for param in group["params"]}

    def options(name, param):
        group = groups[model.get_parameter(name)]
        return adam(np.array(rates)[steps], group["weight_decay"], group["betas"], group["eps"])

    return options


class Recipe(NamedTuple):
    model: Callable
    reference: Callable
    total_steps: int
    clip_grad_norm: float | None
    sizes: dict = {}  # noqa: RUF012  # What the block leaves to its caller.
    late_boundaries: tuple = ()


BY_EPOCH = {"steps_per_epoch": EPOCH}
RECIPES = {
    "torchtitan_llama3_8b": Recipe(llama, torchtitan, 1000, 1.0),
    "olmo3_7b": Recipe(olmo, olmo3, 1_192_093, 1.0),
    "megatron_gpt3_175b": Recipe(gpt, megatron, 500_000, 1.0, late_boundaries=(430_000,)),
    "nanotron_tiny_llama": Recipe(llama, nanotron, 2000, 1.0),
    "litgpt_tinyllama": Recipe(llama, litgpt, 2_861_022, 1.0),
    "modernbert_base_decay": Recipe(
        modernbert, modernbert_decay, 12_500, None, {"tokens_per_step": 4_000_000}
    ),
    "nanochat_d12": Recipe(nanochat_gpt, nanochat, 2520, None),
    "dinov2_vitl16": Recipe(dinov2_student, dinov2, 125_000, None),
    "mmdetection_1x": Recipe(resnet, mmdetection, 12 * EPOCH, None, BY_EPOCH),
    "open_clip_vit": Recipe(clip, open_clip, 32 * EPOCH, None, BY_EPOCH),
    "transformers_default": Recipe(llama, trainer_default, 3 * EPOCH, 1.0, BY_EPOCH),
}
each_recipe = pytest.mark.parametrize("file", RECIPES)


def build(file, model):
    return build_optimizer(model, PUBLISHED / f"{file}.yaml", **RECIPES[file].sizes)


def steps_to_check(recipe):
    """All of the first 25,000, which hold every warm-up. Then those near a boundary, and 5,000 spread evenly."""
    total = recipe.total_steps
    near = [np.arange(boundary - 200, boundary + 200) for boundary in (*recipe.late_boundaries, total)]
    steps = np.unique(np.concatenate([np.arange(25_000), *near, np.linspace(0, total, 5000, dtype=int)]))
    return steps[steps < total]


def assert_as_published(file, model, steps, groups, history):
    """`history(index, key)` gives the values of a group's option at those steps."""
    options_of = RECIPES[file].reference(model, steps)
    params = dict(model.named_parameters())
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(params)
    for index, group in enumerate(groups):
        found = {}
        for name in group["param_names"]:
            for key, expected in options_of(name, params[name]).items():
                if key == "coupled_decay":  # Our Muon multiplies its decay by lr / initial_lr, and not by lr.
                    key, expected = "weight_decay", expected * group["initial_lr"]
                if key not in found:
                    found[key] = np.array(history(index, key), dtype=float)
                expected = np.broadcast_to(np.array(expected, dtype=float), found[key].shape)
                np.testing.assert_allclose(
                    found[key], expected, rtol=1e-9, atol=0, err_msg=f"{key} of {name}"
                )


def test_every_block_is_tested_and_documented():
    files = {path.stem for path in PUBLISHED.iterdir()}
    page = (PUBLISHED.parents[1] / "docs" / "reference" / "recipes.md").read_text()
    assert files == RECIPES.keys()
    assert [file for file in files if f"published/{file}.yaml" not in page] == []


@each_recipe
def test_the_timeline_has_the_published_options_over_the_whole_run(file):
    recipe = RECIPES[file]
    model, steps = recipe.model(), steps_to_check(recipe)
    optimizer, driver = driven(build(file, model))
    assert driver.setup.length.total_steps == recipe.total_steps
    plans = [driver.setup.timeline.at(Progress(step), driver.setup.length) for step in steps.tolist()]

    def history(index, key):
        group = optimizer.param_groups[index]
        if key == "lr":
            return [group["initial_lr"] * plan.lr_factor(group["name"]) for plan in plans]
        if key in plans[0].options.get(group["name"], ()):
            return [plan.options[group["name"]][key] for plan in plans]
        return [group[key]] * len(plans)

    assert_as_published(file, model, steps, optimizer.param_groups, history)


@each_recipe
def test_real_steps_on_bfloat16_weights_have_the_published_options_and_draw_no_warning(file):
    model, seen = RECIPES[file].model().bfloat16(), []
    before = weights(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="optfactory")
        optimizer = build(file, model)
        for step in range(105):  # The most patient audit waits 100 steps.
            fill_gradients(model, step)
            seen.append([dict(group) for group in optimizer.param_groups])
            optimizer.step()
    assert moved(model, before)
    assert_as_published(
        file, model, np.arange(105), seen[0], lambda index, key: [groups[index][key] for groups in seen]
    )
    for group in optimizer.param_groups:
        has_kahan_sums = all(optimizer.state[p].get("kahan_comp") is not None for p in group["params"])
        assert has_kahan_sums or group["rounding"] == "stochastic"


@each_recipe
def test_a_block_plans_without_a_warning_and_clips_as_published(file):
    recipe = RECIPES[file]
    plan = plan_optimizer(recipe.model(), PUBLISHED / f"{file}.yaml", **recipe.sizes)
    assert plan.warnings == ()
    assert plan.recipe.get("clip_grad_norm") == recipe.clip_grad_norm


def test_mmdetections_block_takes_the_steps_of_torchs_sgd():
    models = [resnet()]
    models.append(copy.deepcopy(models[0]))
    configs = [load_config(PUBLISHED / "mmdetection_1x.yaml", overrides=own) for own in ([], ["name=sgd"])]
    for model, config in zip(models, configs, strict=True):
        model.double()
        optimizer = build_optimizer(model, config, **BY_EPOCH)
        for step in range(30):
            fill_gradients(model, step)
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)
