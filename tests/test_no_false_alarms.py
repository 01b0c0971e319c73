"""Every recipe runs without a warning on the models that it is meant for. pytest turns a warning into an error."""

import peft
import pytest
import torch
import transformers

from optfactory import build_optimizer, load_config
from tests.models import moved, weights
from tests.test_recipes import RECIPES, SMALL, TOKENS, llava

pytestmark = pytest.mark.sweep

TEXT = {"input_ids": TOKENS, "labels": TOKENS}
LABELS = {"labels": torch.tensor([0, 1])}
WORDS = {**SMALL, "vocab_size": 32}


def made(name, task, batch, **config):
    """A function that makes the model, a batch for it, and the task that PEFT is told."""

    def make():
        cls = getattr(transformers, name)
        images = {"pixel_values": torch.randn(2, 3, 16, 16)} if "Image" in name else {}
        return cls(cls.config_class(**config)), batch | images, task

    return make


MODELS = {
    "llama": made("LlamaForCausalLM", "CAUSAL_LM", TEXT, **WORDS),
    "qwen": made(
        "Qwen2ForCausalLM", "CAUSAL_LM", TEXT, **WORDS, num_key_value_heads=1, tie_word_embeddings=True
    ),
    "gpt2": made("GPT2LMHeadModel", "CAUSAL_LM", TEXT, n_embd=16, n_layer=6, n_head=2, vocab_size=32),
    "mixtral": made(
        "MixtralForCausalLM", "CAUSAL_LM", TEXT, **WORDS, num_key_value_heads=2, num_local_experts=2
    ),
    "t5": made(
        "T5ForConditionalGeneration",
        "SEQ_2_SEQ_LM",
        TEXT,
        d_model=16,
        d_ff=16,
        num_layers=2,
        vocab_size=32,
        decoder_start_token_id=0,
    ),
    "bert": made("BertForMaskedLM", None, TEXT, **WORDS),
    "distilbert": made(
        "DistilBertForSequenceClassification",
        "SEQ_CLS",
        {"input_ids": TOKENS} | LABELS,
        dim=16,
        hidden_dim=16,
        n_layers=2,
        n_heads=2,
        vocab_size=32,
    ),
    "roberta": made("RobertaForSequenceClassification", "SEQ_CLS", {"input_ids": TOKENS} | LABELS, **WORDS),
    "vit": made("ViTForImageClassification", None, LABELS, **SMALL, image_size=16, patch_size=8),
    "resnet": made(
        "ResNetForImageClassification", None, LABELS, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "phi": made("PhiForCausalLM", "CAUSAL_LM", TEXT, **WORDS),
    "modernbert": made(
        "ModernBertForMaskedLM", None, TEXT, **WORDS, pad_token_id=0, tie_word_embeddings=False
    ),
    "llava": lambda: (*llava(), None),
}
LANGUAGE, CLASSIFIERS = ["llama", "qwen", "gpt2"], ["distilbert", "roberta", "vit", "resnet"]
MEANT_FOR = {
    "basic.yaml": list(MODELS),
    "demo.yaml": ["gpt2"],
    "fine_tune.yaml": CLASSIFIERS,
    "freeze_modules.yaml": ["modernbert"],
    "layer_decay.yaml": [*CLASSIFIERS, "bert", "llama"],
    "least_memory.yaml": [*LANGUAGE, "mixtral", "t5", "distilbert", "vit"],
    "linear_probe.yaml": CLASSIFIERS,
    "llava_frozen_decoder.yaml": ["llava"],
    "llava_patch_embedding.yaml": ["llava"],
    "llava_projector.yaml": ["llava"],
    "llava_stages.yaml": ["llava"],
    "llm_foundry.yaml": ["phi"],
    "lora_plus.yaml": [*LANGUAGE, "t5", "distilbert"],
    "muon.yaml": [*LANGUAGE, "mixtral", "t5", "vit", "resnet"],
    "new_tokens.yaml": [*LANGUAGE, "bert"],
    "one_attention_layer.yaml": ["gpt2"],
    "one_attention_layer_by_pattern.yaml": ["gpt2"],
    "pretrain.yaml": LANGUAGE,
    "probe_then_tune.yaml": CLASSIFIERS,
}


# These name weights of the base model, which LoRA freezes.
ONLY_WHOLE = {"demo.yaml", "llava_patch_embedding.yaml", "llm_foundry.yaml"}
ONLY_LORA = {"lora_plus.yaml"}
RUNS = [
    (recipe, kind, form)
    for recipe, kinds in MEANT_FOR.items()
    for kind in kinds
    for form, others in (("whole", ONLY_LORA), ("lora", ONLY_WHOLE))
    if recipe not in others
]


def test_every_recipe_is_run():
    assert MEANT_FOR.keys() == {path.name for path in RECIPES.glob("*.yaml")}


def with_lora(model, task):
    layers = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Conv2d)]
    is_resnet = "ResNet" in type(model).__name__
    targets = (
        layers if is_resnet else ["q_proj", "v_proj"] if "Mixtral" in type(model).__name__ else "all-linear"
    )
    saved = ["classifier"] if "Image" in type(model).__name__ else None
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=targets, task_type=task, modules_to_save=saved)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("recipe", "kind", "form"), RUNS)
def test_a_recipe_prints_no_warning(recipe, kind, form, dtype, tmp_path):
    torch.manual_seed(0)
    model, batch, task = MODELS[kind]()
    if recipe == "new_tokens.yaml":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path)
        model.resize_token_embeddings(36, mean_resizing=False)
        batch = dict.fromkeys(batch, TOKENS + 19)
    model = (with_lora(model, task) if form == "lora" else model).to(dtype)
    batch = {key: value.to(dtype) if value.is_floating_point() else value for key, value in batch.items()}
    # LoRA freezes the batch norms, and it is right to ask what becomes of their statistics.
    overrides = ["freeze_norm_stats=true"] if (kind, form) == ("resnet", "lora") else []
    optimizer = build_optimizer(model, load_config(RECIPES / recipe, overrides=overrides))
    before = weights(model)
    # The most patient audit waits 100 steps, which each recipe takes on one model.
    for _ in range(105 if (kind, dtype) == (MEANT_FOR[recipe][0], torch.bfloat16) else 3):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert moved(model, before)
