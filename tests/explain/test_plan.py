import copy
import json
import pickle
import re
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optfactory import build_optimizer, current_stage
from optfactory._explain.folding import fold
from optfactory.optim._shards import local_values
from tests.models import Decoder, fill_gradients, two_towers
from tests.planning import plan
from tests.ranks import run_on_ranks

BLOCK = {
    "disable_grad": {"layers": "0-1,7", "modules": "mlp"},
    "param_groups": [
        {"name": "no_decay", "role": ["norm", "bias"], "weight_decay": 0},
        {"role": "head", "lr_scale": 2},
    ],
}


def test_a_plan_is_immutable():
    result = plan(**BLOCK)
    with pytest.raises(AttributeError):
        result.groups = ()
    with pytest.raises(AttributeError):
        result.groups[0].name = "other"
    with pytest.raises(TypeError):
        result.groups[0].options["lr"] = 1
    result.to_dict()["groups"][0]["options"]["lr"] = 1
    assert copy.deepcopy(result) == plan(**BLOCK) != plan()


def test_a_plan_says_what_the_build_does():
    groups = build_optimizer(Decoder(), {"name": "adamw", **BLOCK}).param_groups
    for planned, built in zip(plan(**BLOCK).groups, groups, strict=True):
        assert (planned.name, list(planned.param_names)) == (built["name"], built["param_names"])
        assert planned.options == {key: built[key] for key in planned.options}


def test_group_of_takes_any_name_of_a_tie_and_suggests_for_a_wrong_one():
    result = plan(Decoder(tied=True), **BLOCK)
    assert result.group_of("output.weight") is result.group_of("tok_embeddings.weight") is result.groups[2]
    with pytest.raises(KeyError, match=r"Did you mean 'norm\.weight'"):
        result.group_of("nrom.weight")


def test_to_dict_is_json():
    whole = plan(**BLOCK).to_dict()
    assert json.loads(json.dumps(whole)) == whole


@pytest.mark.parametrize(
    "block",
    [
        {"name": "adamw", "amsgrad": True},
        {"name": "sgd"},
        {"name": "sgd", "momentum": 0.9},
        {"name": "adafactor"},
        {"name": "decoupled_adamw", "state_dtype": "bfloat16"},
        {"name": "lion", "param_groups": [{"role": "matrix", "optimizer": "adamw"}]},
    ],
)
def test_state_memory_is_what_a_step_allocates(block):
    model, block = Decoder(2), block | {"disable_grad": "wq"}
    planned = sum(group["state_bytes"] for group in plan(model, **block).to_dict()["groups"])
    optimizer = build_optimizer(model, block)
    fill_gradients(model)
    optimizer.step()
    values = [value for state in optimizer.state.values() for value in state.values()]
    assert planned == sum(value.nbytes for value in values if torch.is_tensor(value) and value.ndim)


def without_temporaries(rows):
    """Those are a GPU's, and are tested on the second device."""
    return [{key: value for key, value in row.items() if key != "temporaries"} for row in rows]


@pytest.mark.parametrize(
    "keys", [{"name": "adamw"}, {"name": "decoupled_adamw", "state_dtype": "int8"}], ids=str
)
def test_memory_of_each_stage_is_what_a_run_allocates_alone_and_on_a_rank(keys):
    block = keys | {
        "stages": [{"steps": 1, "train_only": "output"}, {"steps": 1, "disable_grad": "output|wq"}, {}]
    }
    planned = plan(wide_model(), **block)
    assert without_temporaries(planned.to_dict()["memory"]) == allocated(block)
    first, second = run_on_ranks(allocated, block, True)
    assert without_temporaries(planned._memory(2).plain()) == first
    assert second[-1]["state"] < first[-1]["state"]
    assert re.search(
        r"stage +weights +gradients +state +temporaries +total\n\S+ +\S+ KiB +2.6 KiB", str(planned)
    )


def wide_model():
    return Decoder(2, width=40, vocabulary=33).bfloat16()


def allocated(block, is_sharded=False):
    def size(tensors):
        return sum(
            local_values(t).untyped_storage().nbytes() for t in tensors if torch.is_tensor(t) and t.ndim
        )

    model, found = wide_model(), []
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = build_optimizer(model, block)
    for _ in block["stages"]:
        stage = current_stage(optimizer)
        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        gradients = size(param.grad for param in model.parameters())
        optimizer.step()
        state = size(value for state in optimizer.state.values() for value in state.values())
        found.append(
            {"stage": stage, "weights": size(model.parameters()), "gradients": gradients, "state": state}
        )
    return found


def test_the_map_has_a_row_for_each_run_of_alike_layers():
    text = str(plan(**BLOCK))
    assert (
        """
tok_embeddings  A

layers     attention  attention_norm  mlp  ln_2
0-1, 7     A B        B               -    B
2-6, 8-11  A B        B               A B  B

norm    B
output  C x2
"""
        in text
    )
    assert "frozen: 12 tensors, 840 elements" in text


def test_a_submodule_is_opened_where_its_parts_differ():
    assert re.search(r"attention +attention\nlayers +wq +wo .*\n0-11 +- +A ", str(plan(disable_grad="wq")))


def test_every_stage_gets_its_map():
    text = str(
        plan(
            two_towers(), stages=[{"name": "align", "steps": 5, "train_only": "projector"}, {"name": "full"}]
        )
    )
    align, full = text.split("Stage align: 5 steps")[1].split("Stage full: open-ended")
    assert re.search(r"\n0-3( +-){4}\n", align)
    assert re.search(r"\n0-3( +A){4}\n", full)


def test_a_wide_block_fits_80_columns_with_no_name_cut():
    parts = [f"a_rather_long_submodule_{letter}" for letter in "abcdefg"]
    model = nn.ModuleList(nn.ModuleDict({part: nn.Linear(2, 2) for part in parts}) for _ in range(3))
    text = str(plan(model, layer_decay=0.5))
    assert max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in parts)


HOSTILE = "[bold]<script>:smile:\x1b[31m"


def hostile_plan():
    model = nn.ModuleDict({HOSTILE: nn.Linear(2, 2)})
    return plan(model, on_empty="warn", disable_grad="[qkv]<i>", param_groups=[{"ndim": 1, "name": HOSTILE}])


def test_names_and_patterns_stay_text_in_the_terminal():
    text = str(hostile_plan())
    assert text.count(r"[bold]<script>:smile:\x1b[31m") >= 2
    assert "'[qkv]<i>'" in text
    assert "\x1b" not in text


def test_names_and_patterns_stay_text_in_html():
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(hostile_plan()._repr_html_())
    assert tags == {"div", "h4", "table", "tr", "th", "td", "b"}
    assert "[bold]<script>" in "".join(texts)
    assert "'[qkv]<i>'" in "".join(texts)


def unfolded(name):
    if not (braces := re.search(r"\{(.*?)\}", name)):
        return [name]
    spans = [(part.split("-")[0], part.split("-")[-1]) for part in braces[1].split(",")]
    numbers = [n for first, last in spans for n in range(int(first), int(last) + 1)]
    return [full for n in numbers for full in unfolded(name.replace(braces[0], str(n), 1))]


@given(st.dictionaries(st.tuples(st.integers(0, 11), st.integers(0, 2)), st.booleans()))
def test_folded_names_spell_exactly_the_names_that_were_folded(labels):
    labelled = [(f"layers.{layer}.experts.{expert}.w1", label) for (layer, expert), label in labels.items()]
    assert sorted((name, label) for folded, label in fold(labelled) for name in unfolded(folded)) == sorted(
        labelled
    )


def test_a_pickled_plan_gives_every_answer_and_names_nothing_private():
    original = plan(param_groups=[{"role": "bias", "lr": 1}], stages=[{"steps": 1, "train_only": "mlp"}, {}])
    data = pickle.dumps(original)
    twin = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert b"optfactory._" not in data
    assert (twin, twin.to_dict(), str(twin), twin._repr_html_()) == (
        original,
        original.to_dict(),
        str(original),
        original._repr_html_(),
    )
    assert twin.why("norm.bias") == original.why("norm.bias")


def test_the_state_of_another_librarys_class_is_sized_at_the_real_shapes():
    model = torch.nn.Linear(48, 40, bias=False)
    sizes = [
        plan(model, name=name, **({"lr": 1} if "optimi." in name else {})).to_dict()["groups"][0][
            "state_bytes"
        ]
        for name in ("pytorch_optimizer.SM3", "optimi.Lion", "pytorch_optimizer.AliG")
    ]
    assert sizes[1:] == [48 * 40 * 4, None]
    assert sizes[0] in (None, (48 * 40 + 48 + 40) * 4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torchao is installed beside the newer torch")
def test_quantised_state_has_no_guessed_size():
    found = plan(torch.nn.Linear(256, 256), name="torchao.optim.AdamW8bit")
    assert "Optimizer state: unknown" in str(found)


def test_the_memory_that_backward_needs_for_a_tied_weight_is_told():
    assert "backward needs 2.0 KiB more" in str(plan(Decoder(1, tied=True)))
    assert "backward needs" not in str(plan(Decoder(1, tied=True), step_in_backward=True))
    assert "backward needs" not in str(plan(Decoder(1)))
