"""Plans that are valid, but on which the model would not do what its user expects."""

import peft
import pytest
import torch
import transformers
from torch import nn

from optfactory import build_optimizer, plan_optimizer
from tests.models import Decoder, with_adapters
from tests.planning import plan


@pytest.mark.parametrize("name", ["decoupled_adamw", "adamw", "rmsprop", "adagrad", "pytorch_optimizer.Yogi"])
def test_float16_second_moments_are_warned_of(name):
    (warning,) = plan(Decoder(1).half(), name=name).warnings
    assert "tok_embeddings.weight" in warning
    assert "float16" in warning


@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        (torch.float16, {"name": "decoupled_adamw", "state_dtype": "float32"}),
        (torch.float16, {"name": "lion"}),
        (torch.float16, {"name": "sgd", "momentum": 0.9}),
        (torch.bfloat16, {}),
    ],
)
def test_low_precision_other_than_float16_gets_no_warning(dtype, block):
    assert not plan(Decoder(1).to(dtype), **block).warnings


def test_frozen_float16_weights_get_no_warning():
    model = Decoder(1)
    model.layers.half()
    assert not plan(model, frozen_modules="layers").warnings


def with_norm(norm):
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 4), norm), "head": nn.Linear(4, 2)})


@pytest.mark.parametrize(
    "block", [{"frozen_modules": "body"}, {"stages": [{"steps": 1, "train_only": "head"}, {}]}]
)
@pytest.mark.parametrize("is_training", [True, False])
def test_a_frozen_norm_whose_statistics_move_is_warned_of(block, is_training):
    (warning,) = plan(with_norm(nn.BatchNorm1d(4)).train(is_training), **block).warnings
    assert "body.1 (BatchNorm1d)" in warning


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d(4).eval(),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.BatchNorm1d(4, momentum=0),
        nn.LayerNorm(4),
    ],
)
def test_a_frozen_norm_whose_statistics_stand_still_gets_no_warning(norm):
    assert not plan(with_norm(norm), frozen_modules="body").warnings


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, attention_bias=True, **sizes)
    )


ADAPTERS = {
    "lora": peft.LoraConfig(target_modules=["q_proj"]),
    "dora": peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], use_dora=True),
    "copies": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "input_layernorm"]),
    "biases": peft.LoraConfig(target_modules=["q_proj"], bias="all"),
    "own biases": peft.LoraConfig(target_modules=["q_proj"], bias="lora_only"),
    "tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]),
    "ia3": peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_only_what_peft_leaves_out_of_its_file_is_warned_of(name):
    model = nn.ModuleDict({"tuned": peft.get_peft_model(llama(), ADAPTERS[name]), "outside": nn.Linear(1, 1)})
    assert not plan(model).warnings
    (warning,) = plan(model, enable_grad={"modules": "model.norm"}).warnings
    assert "model.norm.weight will train" in warning
    assert not [
        key
        for key in peft.get_peft_model_state_dict(model.tuned, save_embedding_layers=False)
        if "model.norm" in key
    ]


def test_doras_magnitudes_are_no_norm():
    found = plan(peft.get_peft_model(llama(), ADAPTERS["dora"]), disable_grad={"role": "norm"})
    assert len([name for name in found.trainable if "magnitude" in name]) == 3
    assert not found.warnings


def test_lora_plus_covers_an_embeddings_b_matrix():
    found = plan_optimizer(peft.get_peft_model(llama(), ADAPTERS["dora"]), "yamls/lora_plus.yaml")
    assert {name.split(".default")[0].rpartition(".")[2] for name in found.groups[1].param_names} == {
        "lora_B",
        "lora_embedding_B",
    }


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"train_only": ["lora", {"role": "norm"}]}, ["train_only[1]: nothing that", "came frozen"]),
        (
            {"enable_grad": "output", "disable_grad": "output"},
            ["enable_grad: nothing that", "frozen by disable_grad"],
        ),
        (
            {
                "train_only": "lora",
                "stages": [{"steps": 1, "train_only": "lora_A"}, {"enable_grad": "output"}],
            },
            ["stages[1].enable_grad", "frozen by train_only"],
        ),
    ],
)
def test_an_item_of_which_nothing_trains_is_warned_of(block, words):
    (warning,) = plan(with_adapters(), **block).warnings
    assert all(word in warning for word in words)


def test_an_item_that_trains_in_some_stage_gets_no_warning():
    stages = [{"steps": 1, "train_only": "lora"}, {}]
    assert not plan(with_adapters(), enable_grad="output", stages=stages).warnings


def test_lazy_layers_are_frozen_and_have_their_dimensions():
    model = nn.Sequential(nn.LazyConv1d(2, 1), nn.LazyLinear(2), nn.LazyLinear(2))
    stages = [{"steps": 1, "frozen_modules": "2"}, {}]
    cfg = {"name": "adamw", "disable_grad": {"ndim": 3}, "param_groups": [{"ndim": 2}], "stages": stages}
    optimizer = build_optimizer(model, cfg)
    assert optimizer.param_groups[1]["param_names"] == ["1.weight", "2.weight"]
    model(torch.ones(1, 3, 4)).sum().backward()
    assert [param.grad is not None for param in model.parameters()] == [False, True, True, True, False, False]
    optimizer.step()
    assert model[2].weight.requires_grad


def test_a_lazy_parameter_of_unknown_dimensions_is_named():
    model = nn.ParameterDict({"late": nn.UninitializedParameter(), "early": nn.Parameter(torch.ones(1))})
    (warning,) = plan(model, param_groups=[{"ndim": 1}]).warnings
    assert "late are lazy" in warning
