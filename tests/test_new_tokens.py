"""`new_tokens.yaml` on transformers' models, with and without LoRA, and what PEFT then saves."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from optfactory import ConfigWarning, build_optimizer, load_config, plan_optimizer
from tests.models import weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:(Setting `save_emb|Model has `tie_word|Could not find a config)"
)

RECIPE = Path(__file__).parents[1] / "yamls" / "new_tokens.yaml"
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
MODELS = {
    "llama": (CAUSAL, "llama", {"intermediate_size": 8}, "q_proj"),
    "tied llama": (CAUSAL, "llama", {"intermediate_size": 8, "tie_word_embeddings": True}, "q_proj"),
    "phi": (CAUSAL, "phi", {"intermediate_size": 8}, "q_proj"),
    "gpt2": (CAUSAL, "gpt2", {"bos_token_id": 0, "eos_token_id": 0}, "c_attn"),
    "bert": (MASKED, "bert", {"intermediate_size": 8}, "query"),
}
TOKENS = torch.tensor([[20, 21, 22, 23, 3, 20]])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads a tiny model from a folder, as a pretrained one is, with `vocabulary` rows."""
    root = tmp_path_factory.mktemp("models")

    def load(name, vocabulary=24, stored=20, dtype=torch.float32):
        auto, kind, options, _ = MODELS[name]
        folder = root / f"{name}{stored}".replace(" ", "_")
        if not folder.exists():
            config = transformers.AutoConfig.for_model(kind, **SIZES | options | {"vocab_size": stored})
            auto.from_config(config).save_pretrained(folder)
        model = auto.from_pretrained(folder).to(dtype)
        torch.manual_seed(0)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    return load


def with_lora(model, targets, **options):
    is_conv1d = model.config.model_type == "gpt2"
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=is_conv1d, **options)
    )


def train(model, optimizer, steps=3, tokens=TOKENS):
    for _ in range(steps):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def survives_saving(model, base, folder, **options):
    model.save_pretrained(folder, **options)
    loaded = peft.PeftModel.from_pretrained(base, folder)
    return torch.equal(loaded.eval()(input_ids=TOKENS).logits, model.eval()(input_ids=TOKENS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_only_the_new_rows_and_the_adapter_train(load, tmp_path, name, has_lora, dtype):
    model = load(name, dtype=dtype)
    model = with_lora(model, [MODELS[name][3]]) if has_lora else model
    before = weights(model)
    build_optimizer(model, RECIPE)  # As when a notebook's cell is run twice.
    train(model, build_optimizer(model, RECIPE))
    for key, param in model.named_parameters():
        rows = (param != before[key]).reshape(len(param), -1).any(1).nonzero().flatten().tolist()
        if "lora_" in key:
            assert rows, key
        else:
            assert rows == ([20, 21, 22, 23] if len(param) == 24 and "c_attn" not in key else []), key
    if has_lora:
        assert survives_saving(model, load(name, dtype=dtype), tmp_path)


def test_padding_in_place_of_the_new_tokens_is_warned_of_and_their_ids_mend_it(load):
    model = load("llama", vocabulary=32, stored=32)
    with pytest.warns(ConfigWarning, match="rows 28-31 of model.embed_tokens.weight, but"):
        train(model, build_optimizer(model, RECIPE), 201)
    config = load_config(RECIPE)
    config["enable_grad"]["rows"] = config["train_only"][0]["rows"] = "20-23"
    before = model.model.embed_tokens.weight.clone()
    train(model, build_optimizer(model, config))
    assert (model.model.embed_tokens.weight != before).any(1).nonzero().flatten().tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize("stored", [20, 24], ids=["resized", "padded"])
@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("llama", ["q_proj"], {}),
        ("llama", ["embed_tokens"], {}),
        ("llama", ["embed_tokens", "lm_head"], {}),
        ("llama", ".*(embed_tokens|lm_head)", {}),
        ("llama", "all-linear", {}),
        ("llama", ["q_proj"], {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", ["lm_head"], {"trainable_token_indices": [20, 21, 22, 23]}),
        ("tied llama", ["embed_tokens"], {}),
        ("gpt2", ["wte"], {}),
        ("bert", ["query"], {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:(fan_in_fan_out|Found unexpected adapter keys)")
def test_the_warning_comes_exactly_when_peft_loses_the_rows(load, tmp_path, name, targets, options, stored):
    model = with_lora(load(name, stored=stored), targets, **options)
    config = {
        "name": "sgd",
        "enable_grad": {"role": ["embedding", "head"], "exclude": "position|wpe|token_type"},
    }
    plan = plan_optimizer(model, config | {"on_empty": "ignore"})
    with torch.no_grad():
        for key in plan.trainable:
            model.get_parameter(key).add_(torch.rand_like(model.get_parameter(key)))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(load(name, stored=stored), tmp_path)
    lost = [key for key in plan.trainable if not loaded.get_parameter(key).equal(model.get_parameter(key))]
    assert len(plan.warnings) == bool(lost)
    assert [key for key in plan.trainable if key in "".join(plan.warnings)] == lost[:3]


def test_both_ways_to_save_tokens_in_the_padding_work(load, tmp_path):
    def base():
        return load("tied llama", stored=24)

    model = with_lora(base(), ["q_proj"])
    with pytest.warns(ConfigWarning, match="save_embedding_layers=True.*trainable_token_indices") as caught:
        train(model, build_optimizer(model, RECIPE))
    assert "modules_to_save" not in str(caught[0].message)
    assert not survives_saving(model, base(), tmp_path)
    assert survives_saving(model, base(), tmp_path, save_embedding_layers=True)

    model = with_lora(base(), ["q_proj"], trainable_token_indices=[20, 21, 22, 23])
    train(model, build_optimizer(model, {"name": "adamw"}))
    assert survives_saving(model, base(), tmp_path)


def test_a_resized_model_with_no_stored_config_is_warned_of(load, tmp_path):
    model = load("llama")
    model.name_or_path = ""
    model = with_lora(model, ["q_proj"])
    with pytest.warns(ConfigWarning, match="save_embedding_layers"):
        train(model, build_optimizer(model, RECIPE))
    assert not survives_saving(model, load("llama"), tmp_path)


def test_a_model_from_the_hubs_cache_is_warned_of_only_offline(load, tmp_path, monkeypatch):
    model, repo = load("llama"), tmp_path / "models--someone--tiny"
    shutil.copytree(model.name_or_path, repo / "snapshots" / ("0" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model.name_or_path = "someone/tiny"
    model = with_lora(model, ["q_proj"])
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    assert not plan_optimizer(model, RECIPE).warnings
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert plan_optimizer(model, RECIPE).warnings
    assert not [key for key in peft.get_peft_model_state_dict(model) if "embed_tokens" in key]


def test_lora_on_a_model_that_was_built_for_before_draws_no_warning(load):
    model = load("llama")
    build_optimizer(model, {"name": "adamw", "train_only": {"role": "head"}})
    assert not plan_optimizer(with_lora(model, ["q_proj"]), {"name": "adamw"}).warnings


def test_tables_under_modules_to_save_keep_their_other_rows(load):
    model = with_lora(load("llama"), ["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    before = weights(model)
    train(model, build_optimizer(model, RECIPE))
    tables = {name: param for name, param in model.named_parameters() if "modules_to_save" in name}
    moved = [(param != before[name]).any(1).nonzero().flatten().tolist() for name, param in tables.items()]
    assert moved == [[20, 21, 22, 23]] * 2


def test_a_short_run_hears_of_rows_without_a_gradient_in_its_last_step(load):
    model = load("llama")
    optimizer = build_optimizer(model, load_config(RECIPE, overrides=["total_steps=20"]))
    train(model, optimizer, 19, TOKENS % 20)
    with pytest.warns(ConfigWarning, match="none of them has had a gradient"):
        train(model, optimizer, 1, TOKENS % 20)
