"""Each file in yamls/ does its job on a real model."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from examples import demo
from optfactory import build_optimizer, current_stage, load_config, plan_optimizer, step_stats
from optfactory._cli import main
from optfactory.testing import assert_groups
from tests.models import Decoder, fill_gradients, frozen_names, moved, weights
from tests.planning import names

RECIPES = Path(__file__).parents[1] / "yamls"
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(1, 17).reshape(2, 8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def train(model, optimizer, steps, scheduler=None, **batch):
    """Returns the names of the parameters that moved."""
    before = weights(model)
    for _ in range(steps):
        model(**(batch or {"input_ids": TOKENS, "labels": TOKENS})).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return moved(model, before)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, vocab_size=32))


def test_every_recipe_is_tested_here():
    source = Path(__file__).read_text()
    assert [path.name for path in RECIPES.glob("*.yaml") if f'"{path.name}"' not in source] == []


def test_basic():
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=32)
    )
    plan = plan_optimizer(model, RECIPES / "basic.yaml")
    assert set(plan.groups[1].param_names) == names(r"ln_|bias|wpe", model)
    assert [group.options["weight_decay"] for group in plan.groups] == [0.1, 0]


def test_least_memory():
    model = llama().bfloat16()
    optimizer = build_optimizer(model, load_config(RECIPES / "least_memory.yaml", overrides=["lr=0.01"]))
    assert train(model, optimizer, 3) == set(weights(model))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(param.grad is None for param in model.parameters())
    assert optimizer.state[model.model.layers[0].mlp.down_proj.weight]["exp_avg_codes"].dtype == torch.int8


def test_fine_tune():
    config = transformers.DistilBertConfig(dim=16, hidden_dim=16, n_layers=2, n_heads=2, vocab_size=32)
    plan = plan_optimizer(
        transformers.DistilBertForSequenceClassification(config), RECIPES / "fine_tune.yaml"
    )
    options = [plan.group_of(f"pre_classifier.{name}").options for name in ("weight", "bias")]
    assert [(each["lr"], each["weight_decay"]) for each in options] == [(2e-4, 0.01), (2e-4, 0)]


@pytest.mark.sweep
def test_a_pretrained_model_learns_under_basic_in_bfloat16_as_in_float32():
    gains = []
    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
        first = model(TOKENS, labels=TOKENS).loss.item()
        train(model, build_optimizer(model, load_config(RECIPES / "basic.yaml", overrides=["lr=2e-5"])), 5)
        gains.append(first - model(TOKENS, labels=TOKENS).loss.item())
    assert gains[1] == pytest.approx(gains[0], rel=0.15)
    assert gains[0] > 1


def test_demo(capsys):
    assert demo.main(["--config", str(RECIPES / "demo.yaml"), "--steps", "10"]) == 0
    assert "bit-identical: 8 of 8" in capsys.readouterr().out


def test_llm_foundry():
    expected = {"norm.weight": "norm", "norm.bias": "frozen", "output.weight": "default"}
    assert_groups(Decoder(), RECIPES / "llm_foundry.yaml", expected)
    assert load_config(RECIPES / "llm_foundry.yaml")["lr"] == 1e-4


def test_freezing_by_module_path_from_the_command_line(capsys):
    command = ["explain", str(RECIPES / "freeze_modules.yaml"), "--model", "tests.models:Decoder"]
    assert main([*command, "frozen_modules=tok_embeddings,layers.0.attention"]) == 0
    out = capsys.readouterr().out
    assert "frozen: 5 tensors, 400 elements" in out
    assert "trainable: 143 tensors, 5,600 elements" in out
    assert main([*command, "frozen_modules=tik_embeddings,layers.0.attention"]) == 1
    assert "Did you mean 'tok_embeddings'?" in capsys.readouterr().err


def llava():
    """A tiny LLaVA, and a batch for it."""
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**SMALL, vocab_size=32),
        image_token_index=31,
        vision_feature_layer=-1,
    )
    tokens = torch.cat([torch.full((2, 4), 31), TOKENS], dim=1)
    batch = {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 8, 8)}
    return transformers.LlavaForConditionalGeneration(config), batch


@pytest.mark.parametrize(
    ("recipe", "trained"),
    [
        ("llava_projector.yaml", "projector"),
        ("llava_patch_embedding.yaml", "patch_embedding"),
        ("llava_frozen_decoder.yaml", "vision_tower|projector"),
    ],
)
def test_llava(recipe, trained):
    model, batch = llava()
    changed = train(model, build_optimizer(model, RECIPES / recipe), 2, **batch)
    assert frozen_names(model) == names(f"^(?!.*({trained}))", model)
    # LLaVA reads the encoder's hidden states, so the encoder's last norm is never used.
    assert changed == {name for name in names(trained, model) if "post_layernorm" not in name}


def test_llava_in_stages():
    model, batch = llava()
    shorter = ["stages.0.steps=2", "stages.1.steps=2", "stages.1.warmup_steps=2"]
    optimizer = build_optimizer(model, load_config(RECIPES / "llava_stages.yaml", overrides=shorter))
    for stage, trained in [
        ("align", "projector"),
        ("tune", "^(?!.*vision)"),
        ("full", "^(?!.*post_layernorm)"),
    ]:
        assert current_stage(optimizer) == stage
        assert train(model, optimizer, 2, **batch) == names(trained, model)


@pytest.mark.parametrize("recipe", ["one_attention_layer.yaml", "one_attention_layer_by_pattern.yaml"])
def test_one_attention_layer_of_a_pretrained_model(recipe, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    before, config = weights(model), model.config.to_dict()
    train(model, build_optimizer(model, RECIPES / recipe), 3)
    # A step of 1e-16 still shows in a weight that is smaller than about 1e-9.
    changed = {name for name, p in model.named_parameters() if (p - before[name]).abs().max() > 1e-14}
    assert changed == names(r"h\.0\.attn", model)
    assert model.config.to_dict() == config

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_lionw", "decoupled_sgdw"])
def test_a_tiny_scale_holds_weights_still_under_decoupled_decay(name):
    model = Decoder(2)
    pattern = {"pattern": ["tuned", "held"], "blocks": {"tuned": {}, "held": {"lr_scale": 1e-12}}}
    with pytest.warns(UserWarning, match="0.99"):
        optimizer = build_optimizer(
            model, {"name": name, "lr": 1e-4, "weight_decay": 0.01, "block_pattern": pattern}
        )
    for seed in range(100):
        fill_gradients(model, seed)
        optimizer.step()
    assert torch.equal(model.layers[1].ln_2.weight, torch.ones(8))
    assert model.layers[0].ln_2.weight.tolist() == pytest.approx([0.37] * 8, abs=0.01)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
        lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 10),
    ],
    ids=["torch", "transformers"],
)
@pytest.mark.parametrize("architecture", ["Bert", "ViT"])
def test_layer_decay_under_a_scheduler(architecture, schedule):
    if architecture == "Bert":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, vocab_size=32))
        batch = {"input_ids": TOKENS}
    else:
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**SMALL, image_size=8, patch_size=4)
        )
        batch = {"pixel_values": torch.randn(2, 3, 8, 8)}
    optimizer = build_optimizer(model, RECIPES / "layer_decay.yaml")
    train(model, optimizer, 5, schedule(optimizer), labels=torch.tensor([0, 1]), **batch)

    rates = {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}
    top = rates["classifier.weight"]
    assert 0 < top < 4e-5
    for name, rate in rates.items():
        layer = re.search(r"layers?\.(\d)", name)
        assert rate == pytest.approx(
            top * 0.8 ** (2 - int(layer[1]) if layer else 3 * ("embeddings" in name))
        ), name


def test_lora_plus():
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    optimizer = build_optimizer(model, RECIPES / "lora_plus.yaml")
    found = [(set(group["param_names"]), group["lr"]) for group in optimizer.param_groups]
    assert found == [(names("lora_A", model), 1e-4), (names("lora_B", model), 16e-4)]
    assert train(model, optimizer, 2) == names("lora", model)


@pytest.mark.parametrize("kind", ["dense", "experts", "convolutional"])
def test_muon(kind):
    if kind == "dense":
        model, batch, hidden = llama(), {}, "_proj"
    elif kind == "experts":
        config = transformers.MixtralConfig(
            **SMALL, vocab_size=32, num_key_value_heads=2, num_local_experts=4
        )
        model, batch, hidden = transformers.MixtralForCausalLM(config), {}, "_proj"
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        model, hidden = transformers.ResNetForImageClassification(config), "convolution"
        batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 0, 1])}
    recipe = load_config(RECIPES / "muon.yaml")
    recipe["param_groups"][0]["exclude"] = r"\.gate\.weight" if kind == "experts" else {"ndim": 1}
    recipe["param_groups"][1]["role"] = ["norm", "bias"]
    optimizer = build_optimizer(model, recipe)
    first = model(**(batch or {"input_ids": TOKENS, "labels": TOKENS})).loss
    assert train(model, optimizer, 5, **batch) == names(".", model)
    assert model(**(batch or {"input_ids": TOKENS, "labels": TOKENS})).loss < first
    under_muon = {name for name, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]}
    assert under_muon == names(hidden, model)


def test_pretraining_warms_up_holds_and_decays():
    model, rates = llama(), []
    optimizer = build_optimizer(model, RECIPES / "pretrain.yaml", total_steps=250)
    first = model(input_ids=TOKENS, labels=TOKENS).loss
    for _ in range(250):
        rates.append(optimizer.param_groups[0]["lr"])
        train(model, optimizer, 1)
    assert [rates[0], rates[199], rates[225], rates[-1]] == pytest.approx([1.5e-6, 3e-4, 3e-4, 3e-4 * 0.136])
    assert model(input_ids=TOKENS, labels=TOKENS).loss < 0.8 * first
    assert step_stats(optimizer)["step"] == 250


def test_probe_then_tune():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, vocab_size=32))
    optimizer = build_optimizer(model, RECIPES / "probe_then_tune.yaml", total_steps=100)
    batch = {"input_ids": TOKENS, "labels": torch.tensor([0, 1])}
    assert train(model, optimizer, 10, **batch) == names("^classifier", model)
    joined = [frozen_names(model)]
    for _ in range(2):
        train(model, optimizer, 1, **batch)
        joined.append(frozen_names(model))
    assert joined == [names(r"embeddings|layer\.0", model), names("embeddings", model), set()]


def test_new_tokens_on_real_weights():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.resize_token_embeddings(50257 + 4, mean_resizing=False)
    tokens = torch.tensor([[464, 50257, 50258, 318, 50259, 50260]])
    table, first = model.lm_head.weight.detach().clone(), model(tokens, labels=tokens).loss
    optimizer = build_optimizer(model, RECIPES / "new_tokens.yaml")
    assert train(model, optimizer, 3, input_ids=tokens, labels=tokens) == {"transformer.wte.weight"}
    assert (model.lm_head.weight != table).any(1).nonzero().flatten().tolist() == [50257, 50258, 50259, 50260]
    assert model(tokens, labels=tokens).loss < first - 3


@pytest.mark.composer
def test_a_linear_probe_on_real_weights():
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=2).train()
    images, labels = torch.randn(8, 3, 64, 64), torch.arange(8) % 2
    images[labels == 1] = images[labels == 1].mean(2, keepdim=True) * 8  # Stripes.
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = build_optimizer(model, RECIPES / "linear_probe.yaml")
    for _ in range(20):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model(images).argmax(1).tolist() == labels.tolist()
    assert {name for name, value in model.state_dict().items() if not value.equal(before[name])} == {
        "fc.weight",
        "fc.bias",
    }
