"""`split` on fused projections whose queries, keys and values alternate by head."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torch import nn

from benchmarks.muon import exact_direction
from optfactory import build_optimizer, plan_optimizer
from tests.optim.test_muon_models import config, updates
from tests.runs import assert_equal

SMALL = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
FUSED = r"(query_key_value|qkv_proj|c_attn|Wqkv|qkv)\.weight"
NO_PADDING = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "GPTNeoX": ("GPTNeoX", {"intermediate_size": 8}, 3),
    "GPTNeoXJapanese": ("GPTNeoXJapanese", {}, 3),
    "Bloom": ("Bloom", {}, 3),
    "Persimmon": ("Persimmon", {"intermediate_size": 8}, 3),
    "CodeGen": ("CodeGen", {"num_attention_heads": 8, "rotary_dim": 2}, 3),
    "Falcon": ("Falcon", {"multi_query": False}, 3),
    "Falcon with one key": ("Falcon", {"multi_query": True}, [32, 8, 8]),
    "Falcon with groups": ("Falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, [32, 16, 16]),
    "GPTBigCode": ("GPTBigCode", {"multi_query": False}, 3),
    "GPTBigCode with one key": ("GPTBigCode", {"multi_query": True}, [32, 8, 8]),
    "GPT2": ("GPT2", {}, 3),
    "Mpt": ("Mpt", {}, 3),
    "ModernBert": ("ModernBert", {"intermediate_size": 8, **NO_PADDING}, 3),
    "Phi3": ("Phi3", {"intermediate_size": 8, "num_key_value_heads": 2, **NO_PADDING}, [32, 16, 16]),
}


def small(kind, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, f"{kind}Model")
    return cls(cls.config_class(**SMALL | settings)).double().eval()


def block(split=3):
    return config({"param_str_match": FUSED, "split": split})


def value_outputs(model, layer):
    """With a single token, attention gives its value whatever the query and the key are."""
    outputs = []
    handle = layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
    result = model(input_ids=torch.tensor([[3]]))[0]
    handle.remove()
    return torch.autograd.grad((result * torch.randn_like(result)).sum(), outputs)[0].flatten().abs() > 1e-12


@pytest.mark.parametrize("name", MODELS)
def test_the_values_that_a_forward_pass_uses_are_one_matrix(name):
    kind, settings, split = MODELS[name]
    model = small(kind, **settings)
    optimizer = build_optimizer(model, block(split))
    (key,) = optimizer.param_groups[-1]["param_names"]
    is_value = value_outputs(model, model.get_submodule(key.removesuffix(".weight")))
    update, grad = updates(model, optimizer)[key], model.get_parameter(key).grad
    update, grad = (update.T, grad.T) if kind == "GPT2" else (update, grad)
    assert is_value.sum() == (32 if split == 3 else split[-1])
    torch.testing.assert_close(update[is_value], 0.1 * 0.2 * 32**0.5 * exact_direction(grad[is_value]))


class Attention(nn.Module):
    def __init__(self, heads=4, outputs=48):
        super().__init__()
        self.heads, self.size = heads, 16 // heads
        self.qkv, self.out = nn.Linear(16, outputs), nn.Linear(16, 16)


class HeadsThenParts(Attention):
    def forward(self, x):
        b, t, c = x.shape
        return self.qkv(x).view(b, t, self.heads, 3, c // self.heads).unbind(3)


class ChunksOfHeads(Attention):
    def forward(self, x):
        b, t, _ = x.shape
        return torch.chunk(self.qkv(x).reshape(b, t, self.heads, -1).transpose(1, 2), 3, dim=-1)


class Inherited(ChunksOfHeads):
    def forward(self, x):
        return super().forward(x)


class RearrangedByHead(Attention):
    def forward(self, x, rearrange):
        return rearrange(self.qkv(x), "b t (h three d) -> three b h t d", three=3, h=self.heads)


class Rearranged(Attention):
    def forward(self, x, rearrange):
        return rearrange(self.qkv(x), "b t (three h d) -> three b h t d", three=3, h=self.heads)


class PartsThenHeads(Attention):
    def forward(self, x):
        b, t, c = x.shape
        return self.qkv(x).reshape(b, t, 3, self.heads, c // self.heads).permute(2, 0, 3, 1, 4).unbind(0)


class ChunksThenHeads(Attention):
    def forward(self, x):
        return [part.view(len(x), -1, self.heads, self.size) for part in self.qkv(x).chunk(3, -1)]


class HeadsFromTheCaller(Attention):
    def forward(self, x, heads, size):
        return self.qkv(x).view(len(x), x.shape[1], heads, 3, size).unbind(3)


def repeats(model, split=3):
    told = json.loads(build_optimizer(model, block(split)).param_groups[-1]["param_layouts"])
    return [entry[1] for entry in told.values()]


@pytest.mark.parametrize("cls", [HeadsThenParts, ChunksOfHeads, Inherited, RearrangedByHead])
def test_each_module_alternates_as_often_as_it_has_heads(cls):
    assert repeats(nn.ModuleList([cls(4), cls(2), cls(1)])) == [4, 2]


@pytest.mark.parametrize("cls", [PartsThenHeads, ChunksThenHeads, Rearranged])
def test_consecutive_parts_do_not_alternate(cls):
    assert repeats(cls()) == []
    assert not plan_optimizer(cls(), block()).warnings


@pytest.mark.parametrize("split", [4, 12, [4] * 12])
def test_a_split_into_heads_stays_consecutive(split):
    assert repeats(HeadsThenParts(), split) == []


def without_source():
    scope = {}
    exec("def forward(self, x): return self.qkv(x).chunk(3, -1)", scope)
    return type("Typed", (Attention,), {"forward": scope["forward"]})()


@pytest.mark.parametrize("make", [HeadsFromTheCaller, without_source])
def test_an_order_that_the_source_does_not_show_warns_until_sizes_are_given(make):
    (warning,) = plan_optimizer(make(), block()).warnings
    assert "qkv.weight" in warning
    assert "split: [16, 16, 16]" in warning
    assert not plan_optimizer(make(), block([16, 16, 16])).warnings


def test_three_equal_parts_of_fewer_keys_than_queries_warn():
    assert "split: [16, 4, 4]" in plan_optimizer(Attention(outputs=24), block()).warnings[0]


def test_sizes_that_the_heads_cannot_share_warn():
    assert "multiple of 4" in plan_optimizer(HeadsThenParts(), block([18, 15, 15])).warnings[0]


def test_gates_that_alternate_with_their_values_in_fused_experts_are_one_matrix():
    sizes = {"num_local_experts": 2, "intermediate_size": 8, "head_dim": 8, "num_key_value_heads": 2}
    model, key = small("GptOss", **sizes), "layers.0.mlp.experts.gate_up_proj"
    update = updates(model, build_optimizer(model, config({"modules": "gate_up_proj", "split": 2})))[key]
    gates = model.get_parameter(key).grad[1, :, ::2]
    torch.testing.assert_close(update[1, :, ::2], 0.1 * 0.2 * 32**0.5 * exact_direction(gates))


def test_a_resumed_and_an_unpickled_optimizer_cut_as_the_first_does():
    model = HeadsThenParts().double()
    optimizer = build_optimizer(model, block())
    updates(model, optimizer)
    twin, saved = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][-1]["param_layouts"] = "{}"  # As a release that knew no such order wrote it.
    resumed = build_optimizer(twin, block())
    resumed.load_state_dict(saved)
    unpickled = pickle.loads(pickle.dumps((model, optimizer)))
    expected = updates(model, optimizer)
    assert_equal(updates(twin, resumed), expected)
    assert_equal(updates(*unpickled), expected)
