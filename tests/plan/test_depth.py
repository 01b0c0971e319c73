"""`depth: blocks`, one decay for each tower, and the roles beside the main ones."""

import pytest
import torch
import transformers
from torch import nn

from tests.models import Block, Decoder, two_towers
from tests.planning import names, plan, refusal

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 9,
}


class Stage(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(8) for _ in range(depth)))
        self.downsample = nn.Linear(8, 8)

    def forward(self, x):
        return self.blocks(self.downsample(x))


def staged():
    model = nn.Sequential()
    model.stem, model.stages, model.head = (
        nn.Linear(3, 8),
        nn.Sequential(Stage(2), Stage(1), Stage(2)),
        nn.Linear(8, 2),
    )
    return model


def rates(found, *paths):
    return [found.group_of(f"{path}.weight").options["lr"] for path in paths]


def test_blocks_are_numbered_through_stages_and_what_sits_between_goes_with_the_next():
    found = plan(staged(), lr=64, depth="blocks", layer_decay=0.5)
    paths = [
        "stem",
        "stages.0.downsample",
        "stages.0.blocks.1.ln_2",
        "stages.1.downsample",
        "stages.2.blocks.1.ln_2",
        "head",
    ]
    assert rates(found, *paths) == [1, 1, 4, 8, 32, 64]
    assert set(plan(staged(), depth="blocks", disable_grad={"layers": 2}).frozen) == names(
        r"stages\.1", staged()
    )
    pattern = {"pattern": ["a", "b"], "blocks": {"a": {}, "b": {"mlp": {"lr_scale": 0}}}}
    frozen = plan(staged(), depth="blocks", block_pattern=pattern).frozen
    assert set(frozen) == names(r"(0\.blocks\.1|2\.blocks\.0)\.mlp", staged())


@pytest.mark.parametrize(
    "block",
    [
        {"layer_decay": 0.5},
        {"disable_grad": {"layers": -1}},
        {"block_pattern": {"pattern": "a", "blocks": {"a": {}}}},
    ],
)
def test_where_the_two_readings_differ_and_neither_is_given_the_key_is_named(block):
    (warning,) = plan(staged(), **block).warnings
    assert "depth: blocks" in warning
    assert plan(staged(), **block) == plan(staged(), depth="stacks", **block)
    assert plan(staged(), depth="stacks", **block).warnings == plan(**block).warnings == ()


def test_errors_about_layers_name_depth_blocks():
    assert "depth: blocks" in refusal(model=two_towers(), layer_decay=0.5)
    assert "With depth: blocks it has 5 blocks" in refusal(model=staged(), disable_grad={"layers": 4})
    assert "has 5 blocks (0-4)" in refusal(model=staged(), depth="blocks", disable_grad={"layers": 5})


def test_an_encoder_and_its_decoder_are_one_chain_unless_a_name_picks_one():
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=8, d_ff=8, num_layers=2, vocab_size=9)
    )
    for selector in ({"layers": -1}, {"layers": 3}, {"modules": "decoder", "layers": 1}):
        assert set(plan(model, depth="blocks", disable_grad=selector).frozen) == names(
            r"decoder\.block\.1", model
        )


@pytest.mark.parametrize("depth", ["blocks", "stacks"])
def test_each_tower_has_its_own_decay(depth):
    decays = [{"rate": 0.5, "modules": "vision"}, {"rate": 0.25, "modules": "decoder"}]
    found = plan(two_towers(), lr=1, depth=depth, layer_decay=decays)
    assert rates(found, "vision.patch_embed", "vision.blocks.2.ln_2", "projector") == [1 / 16, 0.5, 1]
    assert rates(found, "decoder.tok_embeddings", "decoder.layers.3.ln_2", "decoder.norm") == [
        0.25**5,
        0.25,
        1,
    ]
    assert "already scales" in refusal(model=two_towers(), depth=depth, layer_decay=[decays[0]] * 2)


def test_a_stack_that_leaves_another_unscaled_says_so():
    (warning,) = plan(two_towers(), layer_decay={"rate": 0.5, "stack": "vision.blocks"}).warnings
    assert "decoder.layers will train at the full rate" in warning


def with_role(model, role):
    return set(plan(model, name="no_op", disable_grad={"role": role}).frozen)


def test_no_decay_has_positions_and_marks_but_no_token_table():
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    assert with_role(model, "no_decay") == names("bias|LayerNorm|position_embeddings", model)
    model = Decoder(1)
    model.scale, model.table = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2, 2))
    model.table._no_weight_decay = True
    model.layers[0].__class__ = type("Marking", (Block,), {"no_weight_decay_keywords": lambda _: {"wq"}})
    assert with_role(model, "no_decay") == names("bias|norm|ln_2|scale|table|wq", model)


@pytest.mark.parametrize(
    ("family", "options", "experts", "router"),
    [
        ("Mixtral", {"num_key_value_heads": 2}, r"\.experts\.", r"\.gate\."),
        ("Qwen2Moe", {"num_key_value_heads": 2, "num_experts": 4}, r"\.experts\.", r"\.gate\."),
        ("GraniteMoe", {}, r"experts|put_linear", "router"),
        ("GptOss", {"num_key_value_heads": 2, "num_local_experts": 4}, r"\.experts\.", "router"),
        (
            "SwitchTransformers",
            {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1},
            r"\.experts\.",
            "router",
        ),
    ],
)
def test_experts_and_routers(family, options, experts, router):
    sizes = {} if "Switch" in family else SMALL
    with torch.device("meta"):
        model = getattr(transformers, f"{family}Model")(
            getattr(transformers, f"{family}Config")(**sizes, **options)
        )
    assert with_role(model, "expert") == names(experts, model)
    assert with_role(model, "router") == names(router, model)
