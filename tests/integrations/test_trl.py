"""TRL's trainers with LoRA. With their own optimizer's settings in a config, ours gives their weights."""

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from optfactory.integrations.transformers import configure_optimizer
from tests.models import moved, weights

pytestmark = pytest.mark.trl

RATE, DECAY = 1e-2, 0.1
LIKE_THEIRS = {"name": "adamw", "lr": RATE, "weight_decay": DECAY}
STAGED = {
    "name": "decoupled_lionw",
    "lr": RATE,
    "param_groups": [{"param_str_match": "lora_B", "lr_scale": 4}],
    "frozen_modules": "h.0",
    "stages": [{"steps": 1, "train_only": {"layers": 2}}, {}],
}


def new_trainer(kind, folder, cfg=None):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=3, n_head=2, n_positions=32))
    if kind == "SFT":
        examples = [{"text": f"{n} and one make {n + 1}."} for n in range(8)]
    else:
        examples = [
            {"prompt": f"{n} and one make", "chosen": f" {n + 1}", "rejected": " none"} for n in range(8)
        ]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "max_length": 32}
    options |= {} if cfg else {"learning_rate": RATE, "weight_decay": DECAY, "optim": "adamw_torch"}
    args = getattr(trl, f"{kind}Config")(str(folder), use_cpu=True, bf16=False, report_to="none", **options)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=args,
        train_dataset=Dataset.from_list(examples),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
    )
    if cfg:
        configure_optimizer(trainer, cfg)
    return trainer


def trained(trainer, resume=None):
    trainer.train(resume)
    return weights(trainer.model)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_config_equals_the_trainers_own_optimizer(kind, tmp_path):
    trainer = new_trainer(kind, tmp_path, LIKE_THEIRS)
    before = weights(trainer.model)
    torch.testing.assert_close(trained(trainer), trained(new_trainer(kind, tmp_path)), rtol=0, atol=1e-7)
    assert moved(trainer.model, before) == {name for name in before if "lora_" in name}


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_freezing_holds_and_stages_resume(kind, tmp_path):
    trainer = new_trainer(kind, tmp_path, STAGED)
    before = weights(trainer.model)
    unbroken = trained(trainer)
    assert moved(trainer.model, before) == {
        name for name in before if "lora_" in name and ".h.0." not in name
    }
    resumed = trained(new_trainer(kind, tmp_path, STAGED), str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
