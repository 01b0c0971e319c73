"""llm-foundry's whole `train()` on a tiny MPT. Ours differs from the stock run by one line of its YAML."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

from optfactory import ConfigError, current_stage, list_optimizers
from tests.integrations.trainers import as_launched
from tests.ranks import run_on_ranks

pytestmark = [pytest.mark.foundry, pytest.mark.filterwarnings("ignore:::(composer|llmfoundry)")]

STEPS, CUT = 6, 3
LION = {
    "name": "decoupled_lionw",
    "lr": 1e-3,
    "betas": [0.9, 0.95],
    "weight_decay": 1e-4,
    "disable_grad": "wpe",
    "param_groups": [{"param_str_match": "norm", "lr": 1e-4, "weight_decay": 0.0}],
}
ADAMW = LION | {"name": "decoupled_adamw", "eps": 1e-6}
STAGED = ADAMW | {
    "stages": [
        {"name": "last", "steps": 2, "train_only": {"layers": -1}},
        {"name": "blocks", "steps": 3, "warmup_steps": 3, "disable_grad": {"role": "embedding"}},
        {"name": "all"},
    ]
}
# llm-foundry gives each of these an empty group, before one that is not.
EMPTY_DEFAULT = [{"param_str_match": "norm", "lr": 1e-5}, {"param_str_match": ".*", "lr": 2e-3}]
UNMATCHED = [{"param_str_match": "nothing", "lr": 1e-2}, {"param_str_match": "norm", "lr": 1e-4}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("data"), topics["types"].split()
    pairs = [(" ".join(words[at : at + 3]), " ".join(words[at + 3 : at + 8])) for at in range(0, 256, 8)]
    lines = [json.dumps({"prompt": prompt, "response": f" {response}"}) for prompt, response in pairs]
    (folder / "train.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    """A run sets variables, starts a process group and writes signal files into the working folder."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def config(data, folder, optimizer, ours=True, **changes):
    model = {"d_model": 8, "n_heads": 2, "n_layers": 2, "expansion_ratio": 2, "max_seq_len": 32}
    dataset = {
        "hf_name": "json",
        "hf_kwargs": {"data_dir": str(data), "cache_dir": str(data.parent / "cache")},
    }
    dataset |= {"split": "train", "max_seq_len": 32, "decoder_only_format": True, "shuffle": False}
    whole = {
        "seed": 1,
        "max_seq_len": 32,
        "model": model
        | {"name": "mpt_causal_lm", "vocab_size": 50257, "loss_fn": "torch_crossentropy"}
        | {"attn_config": {"attn_impl": "torch"}},
        "tokenizer": {"name": "openai-community/gpt2", "kwargs": {"model_max_length": 32}},
        "train_loader": {"name": "finetuning", "dataset": dataset, "drop_last": True, "num_workers": 0}
        | {"pin_memory": False, "prefetch_factor": None, "persistent_workers": False},
        "optimizer": copy.deepcopy(optimizer),
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "1ba", "alpha_f": 0.1},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}}
        | ({"optfactory": {}} if ours else {}),
        "loggers": {"inmemory": {}},
        "max_duration": f"{STEPS}ba",
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 2,
        "device_eval_batch_size": 2,
        "precision": "fp32",
        "log_to_console": False,
        "log_config": False,
        "python_log_level": None,
        "save_folder": str(folder),
        "save_filename": "{batch}.pt",
        "save_interval": f"{CUT}ba",
    }
    return OmegaConf.create(whole | changes)


class Outcome:
    def __init__(self, trainer):
        (logger,) = (place for place in trainer.logger.destinations if hasattr(place, "data"))
        self.losses = [float(loss) for _, loss in logger.data["loss/train/total"]]
        self.logged = {key: [value for _, value in values] for key, values in logger.data.items()}
        self.weights = {name: param.detach() for name, param in trainer.state.model.named_parameters()}
        self.optimizer = trainer.state.optimizers[0]
        self.rates = [group["lr"] for group in self.optimizer.param_groups if group["params"]]
        trainer.close()


def run(*args, **changes):
    from llmfoundry.command_utils import train

    return Outcome(train(config(*args, **changes)))


def assert_alike(found, expected, exactly=False):
    """A resumed run has only the last losses."""
    assert len(found.losses) in (STEPS, STEPS - CUT)
    tolerance = {"rtol": 0, "atol": 0 if exactly else 2e-5}
    torch.testing.assert_close(found.losses, expected.losses[-len(found.losses) :], **tolerance)
    torch.testing.assert_close(found.weights, expected.weights, **tolerance)
    assert found.rates == expected.rates


def assert_equals_stock_and_resumes_it(data, folder, block, saved=f"{CUT}.pt", **changes):
    ours = run(data, folder / "ours", block, **changes)
    stock = run(data, folder / "stock", block, ours=False, **changes)
    assert type(ours.optimizer).__module__.startswith("optfactory.")
    assert not type(stock.optimizer).__module__.startswith("optfactory.")
    assert_alike(ours, stock)
    assert_alike(run(data, folder / "on", block, load_path=str(folder / "stock" / saved), **changes), stock)


def assert_stages_resume(data, folder, saved=f"{CUT}.pt", **changes):
    unbroken = run(data, folder / "first", STAGED, **changes)
    resumed = run(data, folder / "second", STAGED, load_path=str(folder / "first" / saved), **changes)
    assert current_stage(resumed.optimizer) == "all"
    assert_alike(resumed, unbroken, exactly=True)
    return unbroken


def assert_recipe_resumes(data, folder, saved=f"{CUT}.pt", **changes):
    """The block's warm-up, decay and clipping take the place of the YAML's other sections."""
    recipe = {"schedule": {"name": "linear", "warmup": "34%"}, "clip_grad_norm": 0.01, "monitor_every": 2}
    stages = [{"name": "last", "steps": "34%", "train_only": {"layers": -1}}, {"name": "all"}]
    block = ADAMW | recipe | {"stages": stages}
    changes |= {"scheduler": {"name": "optfactory"}, "algorithms": {"optfactory": {}}}
    unbroken = run(data, folder / "recipe", block, **changes)
    assert unbroken.logged["lr/default"] == pytest.approx([1e-3, 0.75e-3, 0.25e-3])
    resumed = run(data, folder / "recipe_on", block, load_path=str(folder / "recipe" / saved), **changes)
    assert_alike(resumed, unbroken, exactly=True)
    return unbroken.logged["grad_norm"]


def test_the_blocks_recipe_resumes_exactly(data, tmp_path):
    assert_recipe_resumes(data, tmp_path)


def test_our_run_equals_the_stock_run_and_resumes_it(data, tmp_path):
    assert_equals_stock_and_resumes_it(data, tmp_path, LION)


def test_stages_resume_exactly(data, tmp_path):
    assert_stages_resume(data, tmp_path)


@pytest.mark.parametrize("rules", [EMPTY_DEFAULT, UNMATCHED])
def test_a_stock_checkpoint_with_an_empty_group_keeps_each_groups_rate(rules, data, tmp_path):
    block = ADAMW | {"param_groups": rules}
    stock = run(data, tmp_path / "stock", block, ours=False)
    path = str(tmp_path / "stock" / f"{CUT}.pt")
    assert_alike(run(data, tmp_path / "ours", block | {"on_empty": "ignore"}, load_path=path), stock)


def test_names_in_foundrys_registry_work_and_win_for_that_run_only(data, tmp_path):
    from llmfoundry.registry import optimizers
    from llmfoundry.utils.registry_utils import save_registry

    class Mine(torch.optim.SGD):
        pass

    with save_registry():
        optimizers.register("Mine", func=Mine)
        optimizers.register("lion", func=Mine)
        for name in ("Mine", "lion"):
            block = {"name": name, "lr": 0.1, "frozen_modules": "wte"}
            assert type(run(data, tmp_path / name, block, max_duration="1ba").optimizer) is Mine
    assert "mine" not in list_optimizers()
    assert "lion" in list_optimizers()


def test_a_run_that_fails_early_does_not_change_the_next(data, tmp_path):
    with pytest.raises(Exception, match="no_such_loader"):
        run(data, tmp_path, LION, train_loader={"name": "no_such_loader", "dataset": {}})
    stock = run(data, tmp_path, LION, ours=False, max_duration="1ba")
    assert type(stock.optimizer).__module__.startswith("llmfoundry.")


def test_a_run_fails_if_another_builder_was_used(data, tmp_path):
    def other(model, name, optimizer_config):
        return torch.optim.SGD(model.parameters())

    import llmfoundry.command_utils  # noqa: F401

    script = sys.modules["llmfoundry.command_utils.train"]
    refused = pytest.raises(ConfigError, match=r"algorithms\.optfactory: the SGD .* not built by optfactory")
    with mock.patch.object(script, "build_optimizer", other), refused:
        run(data, tmp_path, LION)


def test_mistakes_are_named(data, tmp_path):
    with pytest.raises(ConfigError, match=r"algorithms\.optfactory: it takes no settings, but has stages"):
        run(data, tmp_path, LION, algorithms={"optfactory": {"stages": []}})
    with pytest.raises(ConfigError, match="Did you mean 'wte'"):
        run(data, tmp_path, LION | {"frozen_modules": "wtee"})


def on_two_ranks(data, folder):
    as_launched()
    assert_equals_stock_and_resumes_it(data, folder, ADAMW)
    return assert_stages_resume(data, folder).weights


def test_two_ranks_end_with_the_same_weights(data, tmp_path):
    first, second = run_on_ranks(on_two_ranks, data, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def sharded(data, folder):
    """FSDP1 runs on a CPU if it is told to. Composer tells it the current GPU."""
    as_launched()
    fsdp = {"state_dict_type": "sharded", "mixed_precision": "FULL", "sync_module_states": False}
    options = {"fsdp_config": fsdp, "saved": f"ep0-ba{CUT}", "save_filename": "rank{rank}.pt"}
    # Each of the tokenizer's 100,000 entries would be saved as an item of its own, which takes a minute.
    no_tokenizer = mock.patch("composer.models.HuggingFaceModel.get_metadata", return_value={})
    with mock.patch("torch.cuda.current_device", return_value=torch.device("cpu")), no_tokenizer:
        assert_equals_stock_and_resumes_it(data, folder, ADAMW, **options)
        assert_stages_resume(data, folder, **options)
        return assert_recipe_resumes(data, folder, **options)


def test_sharded_checkpoints_under_fsdp1(data, tmp_path):
    first, second = run_on_ranks(sharded, data, tmp_path)
    assert first == second


def test_our_examples_are_found_beside_llm_foundry():
    command = [sys.executable, "-m", "examples.train_distributed", "--help"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert "Train in stages" in result.stdout


def test_a_duration_in_tokens_gives_the_length_of_a_run_on_packed_text(data, tmp_path):
    import numpy as np
    from streaming import MDSWriter

    with MDSWriter(out=str(tmp_path / "text/train"), columns={"tokens": "ndarray:int32"}) as writer:
        for first in range(1, 65):
            writer.write({"tokens": np.arange(first, first + 32, dtype=np.int32)})
    dataset = {"local": str(tmp_path / "text"), "split": "train", "max_seq_len": 32, "shuffle": False}
    loader = {"name": "text", "dataset": dataset, "drop_last": True, "num_workers": 0}
    loader |= {"pin_memory": False, "prefetch_factor": None, "persistent_workers": False}
    curve = [{"from": 0, "to": 1, "steps": "256tok"}, {"to": 0.5}]
    block = {"name": "decoupled_lionw", "lr": 1e-3, "schedule": curve, "monitor_every": 1}
    changes = {"train_loader": loader, "max_duration": "768tok", "scheduler": {"name": "optfactory"}}
    rates = run(data, tmp_path, block, **changes).logged["lr/default"]
    assert rates == pytest.approx([0, 5e-4, 1e-3, 8.75e-4, 7.5e-4, 6.25e-4])
