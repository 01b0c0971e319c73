import json
import re
import subprocess
import sys

import pytest

from optfactory._cli import main

MODEL = ["--model", "tests.models:Decoder"]
CONFIG = """
name: adamw
param_groups:
- {param_str_match: norm, lr: 0.5}
- {param_str_match: bias, lr: 0.25}
"""


@pytest.fixture
def explain(write, capsys):
    def explain(*words, config=CONFIG):
        code = main(["explain", str(write(config)), *map(str, words)])
        return code, *capsys.readouterr()

    return explain


def test_explain_shows_groups_totals_and_warnings(explain):
    code, out, _ = explain(*MODEL)
    assert code == 0
    assert re.search(r"B norm +26 +208 +1.6 KiB +0.5 +0.01", out)
    assert "trainable: 148 tensors, 6,000 elements (100.00%)" in out
    assert "train.yaml:5: param_groups[1]" in out.replace("\n", "")


def test_params_shows_who_won_and_lost_with_layers_folded(explain):
    out = explain(*MODEL, "--params")[1]
    assert re.search(
        r"layers.\{0-11\}.attention_norm.bias +norm +won: param_groups\[0\] *\n +lost: param_groups\[1\]", out
    )


def test_files_and_overrides_stand_before_or_after_the_options(explain, write):
    out = explain(write("eps: 0.5\nlr: 3", "more.yaml"), "lr=2", *MODEL, "--json", "weight_decay=0")[1]
    options = json.loads(out)["groups"][0]["options"]
    assert (options["eps"], options["lr"], options["weight_decay"]) == (0.5, 2, 0)


def test_ranks_adds_the_memory_of_one_rank(explain, capsys):
    title, _, row = explain(*MODEL, "--ranks", 4)[1].splitlines()[-3:]
    assert "one of 4 fully sharded ranks" in title
    assert row.split()[::2] == ["5.9", "5.9", "11.7", "5.1", "28.5"]
    whole = json.loads(explain(*MODEL, "--ranks", 4, "--json")[1])
    assert (whole["memory"][0]["weights"], whole["memory_of_a_rank"][0]["weights"]) == (24000, 6000)
    with pytest.raises(SystemExit):
        explain(*MODEL, "--ranks", 0)
    assert "--ranks: a whole number above 0" in capsys.readouterr().err


def test_strict_fails_on_warnings_only(explain):
    assert explain(*MODEL, "--strict")[::2] == (1, "--strict: the plan has 1 warning.\n")
    assert explain(*MODEL, "--strict", "on_overlap=ignore")[0] == 0


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        (MODEL, "name: [", "train.yaml:"),
        ([*MODEL, "lr=-1"], CONFIG, "override 'lr=-1': lr: "),
        ([*MODEL, "absent.yaml"], CONFIG, "absent.yaml: cannot be read"),
        (["--model", "tests.models:Absent"], CONFIG, "Absent"),
    ],
)
def test_an_error_is_a_message_and_exit_1(explain, words, config, message):
    code, out, err = explain(*words, config=config)
    assert (code, out) == (1, "")
    assert message in err


def test_a_hugging_face_folder_needs_only_its_config(explain, tmp_path):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(**sizes, **heads, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    out = explain("--model", tmp_path, "--json", config="name: adamw")[1]
    assert json.loads(out)["totals"]["trainable"]["elements"] == 70_553_706_496


def test_list_shows_arguments(capsys):
    assert main(["list"]) == 0
    assert re.search(r"decoupled_sgdw\n.*\nlr=\(required\) momentum=0 ", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("words", [["--help"], ["explain", "--help"]])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "optfactory", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: optfactory" in result.stdout
    assert "optfactory._cli" in result.stderr
    assert "torch" not in result.stderr


@pytest.fixture
def folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=20, **sizes).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_inspect_shows_the_model_for_a_task_with_its_changes(folder, capsys):
    changes = ["--set", "num_labels=3", "--set", "num_hidden_layers=5"]
    assert main(["inspect", folder, "--task", "sequence-classification", *changes]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["score.weight", "3x8", "head", "task_head"] in rows
    assert ["model.layers.{0-4}.input_layernorm.weight", "8", "no_decay", "norm"] in rows
    assert ["model.layers.0", "to", "model.layers.4", "0-4"] in rows


def test_lora_plus_is_explained_with_an_adapters_config(folder, write, tmp_path, capsys):
    import peft

    peft.LoraConfig(target_modules=["q_proj"], inference_mode=True).save_pretrained(tmp_path / "adapter")
    for adapter in (tmp_path / "adapter", write("r: 2\ntarget_modules: [q_proj]", "lora.yaml")):
        assert (
            main(
                ["explain", "yamls/lora_plus.yaml", "--model", folder, "--adapter", str(adapter), "--strict"]
            )
            == 0
        )
        assert "trainable: 4 tensors" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--task", "causl-lm"], "Did you mean 'AutoModelForCausalLM'"),
        (["--set", "hiden_size=4"], "Did you mean 'hidden_size'"),
        (["--set", "4"], "a change is key=value"),
    ],
)
def test_a_model_option_that_cannot_be_used(folder, words, message, capsys):
    assert main(["inspect", folder, *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.composer
@pytest.mark.parametrize("name", ["timm:resnet18", "timm/resnet18.a1_in1k"])
def test_a_timm_name(name, capsys):
    assert main(["inspect", name, "--set", "num_classes=3"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["fc.weight", "3x512", "head", "task_head"] in rows
    assert ["layer4.0", "to", "layer4.1", "6-7"] in rows


@pytest.fixture
def diff(write, capsys):
    def diff(before, after, *words):
        code = main(["diff", str(write(before, "a.yaml")), str(write(after, "b.yaml")), *MODEL, *words])
        return code, *capsys.readouterr()

    return diff


def test_diff_is_silent_about_two_spellings_of_one_plan(diff):
    before, after = "{name: adamw, frozen_modules: output}", "{name: AdamW, lr: 1e-3, disable_grad: ^output}"
    assert diff(before, after) == (0, "", "")


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (
            "disable_grad: {modules: wq, role: bias}",
            "layers.{0-11}.attention.wq.bias: default -> default (frozen)",
        ),
        ("lr: 0.5", "group default: lr 0.001 -> 0.5"),
        ("rounding: stochastic", "group default: rounding absent -> stochastic"),
        ("clip_grad_norm: 1", "clip_grad_norm: None -> 1.0"),
        ("freeze_norm_stats: true", "freeze_norm_stats: False -> True"),
        ("param_groups: {role: head, lr_scale: 2}", "group head is new: adamw, lr 0.002, weight_decay 0.01"),
    ],
)
def test_diff_prints_what_changes_and_exits_with_1(diff, change, line):
    code, out, _ = diff("name: adamw", f"name: adamw\n{change}")
    assert (code, line in out.splitlines()) == (1, True), out


def test_diff_gives_overrides_to_both_and_tells_an_error_from_a_change(diff):
    assert diff("{name: adamw, lr: 1}", "{name: adamw, lr: 2}", "lr=3")[0] == 0
    code, out, err = diff("name: adamw", "{name: adamw, frozen_modules: absent}")
    assert (code, out, "b.yaml" in err) == (2, "", True)
