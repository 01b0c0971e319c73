"""Whatever comes in, the result is a plan or a `ConfigError`, and nothing else."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optfactory import ConfigError, list_optimizers, load_config, plan_optimizer
from optfactory._spec.keys import BLOCK_KEYS, RULE_KEYS, STAGE_KEYS
from tests.models import Decoder

pytestmark = pytest.mark.sweep

MODEL = Decoder(3, tied=True)
RECIPES = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("yamls/*.yaml"))]

OTHER_KEYS = [
    "lr",
    "betas",
    "weight_decay",
    "pattern",
    "blocks",
    "rate",
    "stack",
    "first",
    "last",
    "a",
    "parameters",
]
KEYS = st.sampled_from(sorted({*BLOCK_KEYS, *RULE_KEYS, *STAGE_KEYS, *OTHER_KEYS}))
WORDS = ["norm", "layers", "mlp", "lr", "a", "null", "no", "optimizer", "1e-3", "\ud800", "\u0663"]
SYNTAX = [
    *"${}[]()\\.*+?|^,:-&!#'\" \t\n019",
    "${",
    "${.",
    "oc.select:",
    "oc.env:",
    "oc.decode:",
    "<<: ",
    "???",
    "- ",
]
PIECES = st.sampled_from(WORDS + SYNTAX)
TEXT = st.lists(PIECES, max_size=6).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.sampled_from(list_optimizers())
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)


def plan_or_refuse(make_config):
    with suppress(ConfigError):
        plan = plan_optimizer(MODEL, make_config())
        assert plan.groups
        assert all(group.param_names for group in plan.groups)
        assert len(plan.to_dict()["params"]) == len(plan.trainable) + len(plan.frozen)


@settings(max_examples=400)
@given(st.sampled_from(list_optimizers()), st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_block_gives_a_plan_or_a_config_error(name, block):
    plan_or_refuse(lambda: {"name": name, **block})


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from([*RULE_KEYS, "lr", "weight_decay"]), VALUES, max_size=2))
def test_any_rule_gives_a_plan_or_a_config_error(rule):
    plan_or_refuse(lambda: {"name": "lion", "on_empty": "warn", "param_groups": [{"ndim": 2, **rule}]})


@settings(max_examples=400)
@given(
    st.sampled_from(RECIPES), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), TEXT), max_size=3)
)
def test_a_damaged_file_gives_a_plan_or_a_config_error(write, text, edits):
    for from_end, length, new in edits:
        at = max(len(text) - from_end, 0)
        text = text[:at] + new + text[at + length :]
    plan_or_refuse(lambda: write(text.encode(errors="surrogatepass")))


@given(st.binary(max_size=30))
def test_any_bytes_give_a_plan_or_a_config_error(write, data):
    plan_or_refuse(lambda: write(data))


@settings(max_examples=400)
@given(st.sampled_from(RECIPES), st.lists(st.tuples(st.lists(KEYS | TEXT, max_size=3), TEXT), max_size=3))
def test_any_override_gives_a_plan_or_a_config_error(write, text, pairs):
    overrides = [f"{'.'.join(keys)}={value}" for keys, value in pairs]
    plan_or_refuse(lambda: load_config(write(text), overrides=overrides))
