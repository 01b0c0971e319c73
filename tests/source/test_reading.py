"""A file as people save and type it gives the clean file's plan, or a message with its line and cause."""

import json

import pytest
from torch import nn

from optfactory import ConfigError, load_config, plan_optimizer
from tests.models import Decoder
from tests.planning import refusal

CLEAN = """\
# réglage
optimizer:
  name: adamw
  lr: 0.001
  betas: [0.9, 0.95]
  amsgrad: false
  disable_grad: [bias]
  param_groups:
  - param_str_match: norm
    weight_decay: 0
"""
BLOCK = {
    "name": "adamw",
    "lr": 0.001,
    "betas": [0.9, 0.95],
    "amsgrad": False,
    "disable_grad": ["bias"],
    "param_groups": [{"param_str_match": "norm", "weight_decay": 0}],
}


def is_clean(path):
    return plan_optimizer(Decoder(), path) == plan_optimizer(Decoder(), BLOCK)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(write, encoding, newline):
    assert is_clean(write(CLEAN.replace("\n", newline).encode(encoding)))


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *(
            ("0.001", rate)
            for rate in ["1e-3", "1E-3", "1.e-3", ".001", "'1e-3'", '" 1e-3 "', "+1e-3", "1e\u22123"]
        ),
        ("0.001", "!!float 1e-3"),
        *(
            ("[0.9, 0.95]", betas)
            for betas in ["(0.9, 0.95)", "0.9, 0.95", "'[0.9, 0.95]'", "['0.9', '.95']"]
        ),
        ("[0.9, 0.95]", "!!python/tuple [0.9, 0.95]"),
        *(("false", word) for word in ["no", "off", "False", "'false'", "0"]),
        ("adamw", "AdamW"),
        ("adamw", "torch.optim.AdamW"),
        ("[bias]", "bias"),
        ("[bias]", "|\n    bias"),
        ("  - param_str_match", "    param_str_match"),
        ("  lr: ", "\xa0\xa0lr:\xa0"),
        ("optimizer:", "---\noptimizer:"),
        ("weight_decay: 0\n", "weight_decay: 0\n...\n---\n"),
        ("optimizer:", "base: &base {lr: 5, name: sgd}\noptimizer:\n  <<: *base"),
        ("optimizer:\n  name: adamw", "a: &a {name: adamw}\nb: &b {name: sgd}\noptimizer:\n  <<: [*a, *b]"),
        ("optimizer:", "data: !include data.yaml\nseed: ???\nother: ${nowhere}\noptimizer:"),
    ],
)
def test_ways_of_typing_the_same(write, clean, typed):
    assert clean in CLEAN
    assert is_clean(write(CLEAN.replace(clean, typed)))


@pytest.mark.parametrize("style", [{"indent": "\t"}, {"indent": 2}, {"separators": (",", ":")}])
def test_a_json_file_is_read(write, style):
    assert is_clean(write(json.dumps({"note": "\U0001f680", "optimizer": BLOCK}, **style), "train.json"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (r'disable_grad: "\bnorm"', "single quotes"),
        (r'disable_grad: "layers\.0"', "single quotes"),
        (r'disable_grad: "\norm"', "single quotes"),
        ("disable_grad: *.bias", "single quotes"),
        ("disable_grad: [qkv]_proj", "single quotes"),
        ("disable_grad: no", "regex or a boolean"),
        ("disable_grad: norm, bias", "list"),
        ("disable_grad: \u2018norm\u2019", "straight quotes"),
        ("disable_grad: {layers: 1:4}", "found '1:4'"),
        ("disable_grad: {layers: 1.10}", "found '1.10'"),
        ("disable_grad: {layers: 0-3,7}", "comma"),
        ("name: sgd", "twice, first on line 1"),
        ("lr:1e-3", "space after the colon"),
        ("lr = 1e-3", "space after the colon"),
        ("\tlr: 1e-3", "tabs"),
        ("lr: 0,001", "decimal point"),
        ("betas: [0,9, 0,95]", "0.9, not 0,9"),
        ("lr:", "found nothing"),
        ("lr: ???", "'???'"),
        ("lr: .nan", "found '.nan'"),
        ("lr: .inf", "found '.inf'"),
        ("lr: true", "found 'true'"),
        ("lr: \x00", "control character"),
        ("lr: *rate", "anchor"),
        ("```", "code fence"),
        ("// fast", "starts with #"),
        ("--- {lr: 1}", "second YAML document"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_its_line_and_cause(write, line, words):
    message = refusal(write(f"name: adamw\n{line}\n"))
    assert "train.yaml:2: " in message
    assert words in message


def test_names_that_look_like_numbers_and_booleans_stay_as_typed(write):
    inner = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("1", "10", "010", "8")})
    model = nn.ModuleDict({"1": inner, "no": nn.Linear(1, 1, bias=False)})
    path = write("name: adamw\nfrozen_modules: [1.10, 010, no]")
    for cfg in (path, load_config(path)):
        assert plan_optimizer(model, cfg).frozen == ("1.10.weight", "1.010.weight", "no.weight")


@pytest.mark.parametrize(
    ("comment", "encoding"), [("\u5b66\u7fd2\u7387\u3001", "shift_jis"), ("\u0403\u0448", "cp1251")]
)
def test_a_comment_in_an_older_code_page(write, comment, encoding):
    assert is_clean(write(CLEAN.replace("r\xe9glage", comment).encode(encoding)))


def test_a_leading_zero_is_not_octal(write):
    frozen = plan_optimizer(Decoder(), write("name: adamw\ndisable_grad: {layers: 010}")).frozen
    assert {name.split(".")[1] for name in frozen} == {"10"}


@pytest.mark.parametrize("value", [1.1, False])
def test_a_name_that_another_parser_has_mangled_is_refused(value):
    assert "Put it in quotes" in refusal(frozen_modules=[value])


def test_a_tag_never_runs_code(write, tmp_path):
    made = tmp_path / "made"
    assert "tag" in refusal(write(f"name: adamw\nlr: !!python/object/apply:os.mkdir ['{made}']"))
    assert not made.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"# only this\n", "empty"),
        (b"- adamw", "a mapping"),
        (b"\xff\xfea", "not whole utf-16"),
    ],
)
def test_files_that_are_no_config(write, content, words):
    with pytest.raises(ConfigError, match=rf"train\.yaml.*{words}"):
        load_config(write(content))


def test_a_path_that_cannot_be_read(tmp_path):
    assert "absent.yaml: cannot be read" in refusal(tmp_path / "absent.yaml")
    assert "cannot be read" in refusal(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["é", "a\u2013b", "±5%", "\u201cx\u201d"])
def test_one_odd_sign_in_a_short_file_does_not_change_its_encoding(write, encoding, name):
    path = write(f"name: sgd\nstages: [{{name: {name}}}]\n".encode(encoding))
    assert load_config(path)["stages"] == [{"name": name}]
