import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.models import Decoder, two_towers
from tests.planning import names, plan, refusal, selected


@pytest.mark.parametrize(
    ("selector", "regex"),
    [
        ("^(?!.*wq)", "^(?!.*wq)"),
        (["wq", {"modules": "mlp"}], "wq|mlp"),
        ({"param_str_match": ["wq", "wo"], "ndim": 1}, r"w[qo]\.bias"),
        ({"modules": "layers.1"}, r"^layers\.1\."),
        ({"modules": "attention"}, r"\.attention\."),
        ({"modules": "*norm"}, "norm"),
        ({"modules": "^norm"}, "^norm"),
        ({"modules": "layers.*.mlp.0"}, r"mlp\.0"),
        ({"modules": "output, tok_embeddings"}, "^output|^tok"),
        ({"modules": "wq.bias"}, r"wq\.bias"),
        ({"layers": 0}, r"^layers\.0\."),
        ({"layers": "0-2,7"}, r"^layers\.[0127]\."),
        ({"layers": -1}, r"^layers\.11\."),
        ({"layers": "9--2"}, r"^layers\.(9|10)\."),
        ({"layers": [1, "3-4"]}, r"^layers\.[134]\."),
        ({"layers": {"first": 2}}, r"^layers\.[01]\."),
        ({"layers": {"last": 2}}, r"^layers\.1[01]\."),
        ({"module_type": "LayerNorm"}, "norm|ln_2"),
        ({"module_type": "Emb*"}, "^tok"),
        ({"module_type": "Module"}, "."),
        ({"ndim": "2-4"}, r"(wq|wo|mlp\..|output|embeddings)\.weight"),
        ({"role": "embedding"}, "^tok"),
        ({"role": "head"}, "^output"),
        ({"role": ["norm", "bias"]}, "norm|ln_2|bias"),
        ({"role": "matrix"}, r"(wq|wo|mlp\..)\.weight"),
        ({"layers": 0, "exclude": ["bias", {"role": "norm"}]}, r"^layers\.0\.(attention\.w.|mlp\..)\.weight"),
        ({"exclude": {"modules": "layers"}}, "^(?!layers)"),
    ],
)
def test_what_selectors_select(selector, regex):
    assert selected(selector) == names(regex)


@pytest.mark.parametrize(
    ("selector", "regex"),
    [
        ({"layers": -1}, r"blocks\.2|layers\.3"),
        ({"layers": 3}, r"layers\.3"),
        ({"modules": "vision", "layers": {"last": 2}}, r"blocks\.[12]"),
    ],
)
def test_layers_hold_in_each_stack(selector, regex):
    assert selected(selector, two_towers()) == names(regex, two_towers())


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        (
            ["norm", "tik_embeddings"],
            "disable_grad[1]: 'tik_embeddings' matches no parameter.\n  Did you mean 'tok_",
        ),
        ({"modules": "mlp,layers.5.atention"}, "Did you mean 'layers.5.attention'"),
        ({"modules": "layers.7.wq"}, "Did you mean 'layers.7.attention.wq'"),
        ({"modules": "atten"}, "matches no module"),
        ("rms_norm", "{role: norm}"),
        ("zzz", "Names start with tok_embeddings, layers"),
        ({"layers": 0, "exclude": "nrom"}, "disable_grad.exclude: 'nrom'"),
        ({"layers": "10-12"}, "'10-12' is out of range: layers has 12 blocks (0-11)"),
        ({"layers": {"last": 13}}, "out of range"),
        ({"module_type": "LayerNrom"}, "Did you mean 'LayerNorm'"),
        ({"modules": "mlp", "role": "norm"}, "must hold at once"),
        ({"ndim": 3}, "selects no parameter"),
    ],
)
def test_selecting_nothing_follows_on_empty(selector, words):
    assert words in refusal(disable_grad=selector)
    assert words in plan(disable_grad=selector, on_empty="warn").warnings[0]
    assert plan(disable_grad=selector, on_empty="ignore").warnings == ()


def test_a_layer_is_out_of_range_for_the_stack_that_modules_picks():
    assert "vision.blocks has 3 blocks" in refusal(
        model=two_towers(), disable_grad={"modules": "vision", "layers": 3}
    )


def test_layers_in_a_model_without_a_stack():
    assert "no stack" in refusal(model=nn.Linear(1, 1), disable_grad={"layers": 0})


def test_one_absent_class_among_several_is_only_a_warning():
    [warning] = plan(disable_grad={"module_type": ["LayerNorm", "RMSNorm"]}).warnings
    assert "'RMSNorm'" in warning


@pytest.mark.parametrize(
    "regex",
    [
        "layers.1",
        r"layers\.[0-3]",
        "layers.1.",
        r"layers\.1.*mlp",
        r"1\.mlp",
        r"layers\.[0-9]",
        r".*layers\.1.*(att.*)+",
    ],
)
def test_a_regex_that_runs_on_into_longer_numbers_does_so_with_a_warning(regex):
    result = plan(disable_grad=regex)
    assert set(result.frozen) == names(regex)
    assert "layers.11" in result.warnings[0]
    assert "{layers: 1}" in result.warnings[0]


@pytest.mark.parametrize(
    "regex",
    [
        r"layers\.1\.",
        r"layers\.\d",
        r"layers\.[0-9]+",
        r"layers\.1[01]",
        r"layers\.(1|10|11)",
        "ln_2",
        r"mlp\.0",
        r"^(?!layers\.1\.)",
        r"\d{2}",
    ],
)
def test_a_regex_that_means_its_numbers_is_silent(regex):
    assert plan(disable_grad=regex).warnings == ()


@pytest.mark.parametrize(
    ("selector", "other"), [("^output", "tok_embeddings"), ({"modules": "tok*"}, "output")]
)
def test_a_tied_parameter_goes_by_any_name_with_a_warning_that_names_the_others(selector, other):
    result = plan(Decoder(tied=True), disable_grad=selector)
    assert result.frozen == ("tok_embeddings.weight",)
    assert f"also selects {other}.weight" in result.warnings[0]


@pytest.mark.parametrize(
    "selector",
    [
        ["^output", "^tok"],
        "output|tok",
        {"role": "embedding"},
        {"role": ["embedding", "head"]},
        [{"role": "head"}, {"role": "embedding"}],
        [{"role": "head"}, {"ndim": 2}],
        {"role": ["head", "norm"], "exclude": {"role": "embedding"}},
        {"role": "matrix", "exclude": {"role": "head"}},
        {"ndim": 2, "exclude": {"role": ["head", "embedding"]}},
    ],
)
def test_a_selector_that_means_both_ends_of_a_tie_or_takes_neither_is_silent(selector):
    assert plan(Decoder(tied=True), disable_grad=selector).warnings == ()


@pytest.mark.parametrize(
    ("block", "verb"),
    [
        ({"param_groups": [{"role": "head", "lr_scale": 10}]}, "selects"),
        ({"param_groups": [{"role": "head", "rows": 0, "lr_scale": 10}]}, "selects"),
        ({"disable_grad": {"role": ["head", "norm"]}}, "selects"),
        ({"train_only": [{"role": "head"}, {"layers": 0}]}, "selects"),
        ({"stages": [{"steps": 2, "train_only": {"role": "head"}}, {"name": "rest"}]}, "selects"),
        ({"scope": {"role": "head"}}, "selects"),
        ({"disable_grad": {"ndim": 2, "exclude": {"role": "head"}}}, "excludes"),
    ],
)
def test_the_role_head_warns_that_it_takes_a_tied_embedding(block, verb):
    (warning,) = plan(Decoder(tied=True), **block).warnings
    assert f"also {verb} tok_embeddings.weight." in warning
    assert "role: [embedding, head]" in warning
    assert plan(Decoder(), **block).warnings == ()


def test_the_embedding_is_named_also_when_the_tied_head_is_registered_first():
    model = nn.ModuleDict({"head": nn.Linear(4, 9), "table": nn.Embedding(9, 4)})
    model.head.weight = model.table.weight
    assert "also selects table.weight." in plan(model, train_only={"role": "head"}).warnings[0]


def test_a_task_head_that_a_tied_model_lacks_is_explained():
    message = refusal(model=Decoder(tied=True), train_only={"role": "task_head"})
    assert "tied to tok_embeddings.weight" in message
    assert "role: [embedding, head]" in message


def test_excluding_one_name_of_a_tie_warns():
    result = plan(Decoder(tied=True), disable_grad={"ndim": 2, "exclude": "^output"})
    assert "also excludes tok_embeddings.weight" in result.warnings[0]


def test_wrappers_do_not_change_the_plan():
    wrapped = Decoder()
    wrapped.layers = nn.ModuleList(checkpoint_wrapper(layer) for layer in wrapped.layers)
    block = {"disable_grad": ["^tok", r"layers\.0\.mlp"], "layer_decay": 0.5}
    assert plan(nn.DataParallel(torch.compile(wrapped)), **block) == plan(**block)


def test_a_role_that_cannot_be_told_is_left_out_with_a_warning():
    model = Decoder(1)
    model.layers[0].mystery = nn.Module()
    model.layers[0].mystery.gamma = nn.Parameter(torch.zeros(8))
    selector = {"role": ["norm", "bias"]}
    result = plan(model, disable_grad=selector)
    assert "layers.0.mystery.gamma" in result.trainable
    assert "layers.0.mystery" in result.warnings[0]
    assert plan(model, disable_grad=selector | {"exclude": "mystery"}).warnings == ()


@pytest.mark.parametrize(
    "block",
    [
        {"disable_grad": {"param_str_match": "layers.1", "exclude": {"layers": "10-11"}}},
        {"disable_grad": ["layers.1", "layers.10", "layers.11"]},
        {"param_groups": [{"layers": "10-11"}, {"param_str_match": "layers.1"}]},
        {"disable_grad": "^output", "frozen_modules": "tok_embeddings"},
    ],
)
def test_what_the_config_has_seen_to_gets_no_warning(block):
    assert plan(Decoder(tied=True), **block).warnings == ()


@pytest.mark.parametrize(
    ("regex", "words"), [("norm|", "matches every name"), (r"layers\.[10-11]\.", "[10-11] is one digit")]
)
def test_a_regex_that_says_something_else_warns(regex, words):
    assert words in plan(param_groups=[{"param_str_match": regex}]).warnings[0]
