"""Runaway input is refused. Without the limits these would hang or fill memory."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from omegaconf import OmegaConf
from torch import nn

from tests.models import Decoder
from tests.planning import plan, refusal, selected


def bomb(level):
    return "a0: &a0 xxxxxxxx\n" + "".join(f"a{i + 1}: &a{i + 1} {level(i)}\n" for i in range(12))


ALIASES = bomb(lambda i: "[" + ", ".join([f"*a{i}"] * 9) + "]") + "optimizer: {name: adamw, betas: *a12}"
TEXTS = bomb(lambda i: f"${{a{i}}}" * 9) + "optimizer: {name: adamw, disable_grad: '${a12}'}"
LISTS = bomb(lambda i: [f"${{a{i}}}"] * 9) + "optimizer: {name: adamw, disable_grad: '${a12}'}"
SELECTS = bomb(lambda i: f"${{oc.select:a{i}}}" * 9) + "optimizer: {name: adamw, disable_grad: '${a12}'}"

RUNAWAY = {
    "size": ("#" * 1_000_001, "larger than"),
    "nesting": ("a: " + "[" * 100 + "]" * 100, "nested more than"),
    "aliases": (ALIASES, "aliases expanded"),
    "text": (TEXTS, "expands to more than"),
    "lists": (LISTS, "expands to more than"),
    "selects": (SELECTS, "expands to more than"),
    "itself": ("optimizer: {name: adamw, disable_grad: {exclude: '${optimizer.disable_grad}'}}", "deep"),
    "resolvers": ("name: adamw\ndisable_grad: " + "${oc.env:PATH,a}" * 200, "expands to more than"),
    "rules": ("name: adamw\nparam_groups:\n" + "- {ndim: 1}\n" * 1001, "more than 1,000"),
    "range": ("name: adamw\ndisable_grad: {layers: 0-999999999}", "out of range"),
    "number": ("name: adamw\nlr: " + "9" * 5000, "expected a number"),
    "count": ("name: adamw\ndisable_grad: 'a{10000000}'", "repeats"),
    "counts": ("name: adamw\ndisable_grad: '(((a?){999}){999}){999}'", "repeats"),
    "length": ("name: adamw\ndisable_grad: " + "a" * 10_001, "longer than"),
    "groups": ("name: adamw\ndisable_grad: " + "(" * 4000 + ")" * 4000, "regex"),
    "ranges": ("name: adamw\ndisable_grad: '(?i)" + r"[\x00-\uffff]" * 700 + "'", "takes too long"),
}


@pytest.mark.parametrize("case", RUNAWAY)
def test_runaway_files_are_refused(write, case):
    text, words = RUNAWAY[case]
    assert words in refusal(write(text))


def test_runaway_configs_in_memory_are_refused():
    assert "more than 100,000 values" in refusal(yaml.safe_load(ALIASES))
    assert "expands to more than" in refusal(OmegaConf.create(TEXTS))
    circle = {"name": "adamw"}
    circle["disable_grad"] = circle
    assert "contains itself" in refusal(circle)


@pytest.mark.parametrize(
    "selector", [r"(\w+\.?)+bias$", "(a|aa)*b", ".*" * 12 + "!", r"(?=(a+)+b)", {"modules": "*a" * 20 + "b"}]
)
def test_a_pattern_that_backtracks_without_end_is_stopped_off_the_main_thread(selector):
    model = nn.ModuleDict({"a" * 80: nn.Linear(1, 1, bias=False)})
    with ThreadPoolExecutor(1) as pool:
        assert "takes too long" in pool.submit(refusal, model=model, disable_grad=selector).result()


@pytest.mark.parametrize(
    "regex",
    [
        r"(\w+\.)+bias$",
        "(norm|mlp)+",
        "norm[\u4e00-\u9fff]?",
        ".*?norm",
        ".*norm|^out",
        r"(?<!attention_)norm",
        r"(\d)\.mlp\.\1",
        r".*\..*\..*\..*\..*s",
    ],
)
def test_a_pattern_that_only_looks_costly_keeps_pythons_meaning(regex):
    assert selected(regex) == {name for name, _ in Decoder().named_parameters() if re.search(regex, name)}


def test_many_patterns_with_wildcards_are_within_the_limits():
    model = Decoder(32)
    regexes = [rf".*layers\.{i}\..*{part}\..*weight.*" for i in range(32) for part in ("attention", "mlp")]
    assert len(plan(model, param_groups=[{"param_str_match": regex} for regex in regexes]).groups) == 65


def test_a_flood_of_problems_is_cut_short():
    message = refusal(disable_grad=[f"absent{number}" for number in range(500)])
    assert message.count("matches no parameter") == 100
    assert "Further problems" in message


def test_a_rule_for_every_parameter_is_within_the_limits():
    model = Decoder(60)
    rules = [{"param_str_match": f"^{re.escape(name)}$", "lr": 0.5} for name, _ in model.named_parameters()]
    assert len(plan(model, param_groups=rules).groups) == len(rules) > 700


def test_a_variable_in_every_rule_is_within_the_limits():
    rules = [{"layers": at, "lr": f"${{oc.env:ABSENT_RATE_{at},0.5}}"} for at in range(200)]
    assert len(plan(Decoder(200, width=2), param_groups=rules).groups) == 201


@pytest.mark.sweep
@pytest.mark.parametrize("key", ["disable_grad", "frozen_modules"])
def test_a_list_of_every_name_is_within_the_limits(key):
    model = nn.ModuleDict({"a_long_name_for_a_language_model_inside_another_model": Decoder(200, width=2)})
    names = [name for name, _ in model.named_parameters()][1:]
    assert len(plan(model, **{key: names}).frozen) == len(names) > 2400
