"""Real models whose structure is easy to misread."""

import peft
import pytest
import torch
import transformers
from torch import nn

from optfactory._model.inventory import take_inventory
from optfactory._model.layouts import infer_layouts
from tests.planning import plan, selected


def on_meta(name, **settings):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))


def test_two_towers_may_share_their_embedding():
    towers = [{"rate": 0.5, "modules": "encoder"}, {"rate": 0.1, "modules": "decoder"}]
    found = plan(
        on_meta("bart", encoder_layers=2, decoder_layers=2), lr=1, depth="blocks", layer_decay=towers
    )
    names = ("shared.weight", "encoder.layers.1.fc1.weight", "decoder.layers.1.fc1.weight")
    assert [found.group_of(name).options["lr"] for name in names] == pytest.approx([0.1**3, 0.5, 0.1])


def test_a_token_tables_adapter_is_decayed_as_the_table_is():
    model = peft.get_peft_model(
        on_meta("llama", num_hidden_layers=1), peft.LoraConfig(target_modules=["embed_tokens"])
    )
    assert not any(
        "lora" in name
        for name in plan(model, param_groups=[{"role": "no_decay", "lr": 1}]).groups[1].param_names
    )


def test_a_router_among_its_experts_is_no_expert():
    model = on_meta("jetmoe", num_hidden_layers=1)
    router = "layers.0.self_attention.experts.router.layer.weight"
    assert router in selected({"role": "router"}, model) - selected({"role": "expert"}, model)


def test_a_router_is_found_beside_a_wrapper_of_its_experts():
    wrapper = nn.ModuleDict({"inner_experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(4))})
    shared = nn.ModuleDict({"gate": nn.Linear(8, 1), "up": nn.Linear(8, 8)})
    moe = nn.ModuleDict(
        {"routed_experts": wrapper, "gate": nn.Linear(8, 4, bias=False), "shared_experts": shared}
    )
    assert selected({"role": "router"}, nn.ModuleDict({"moe": moe, "gate": nn.Linear(8, 8)})) == {
        "moe.gate.weight"
    }


def test_a_projection_that_weighs_the_residual_stream_is_no_head():
    layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2))
    model = nn.ModuleDict(
        {"layers": layers, "output_res_proj": nn.Linear(8, 1), "lm_head": nn.Linear(8, 16, bias=False)}
    )
    assert selected({"role": "head"}, model) == {"lm_head.weight"}


def test_a_projection_that_is_stored_by_heads_is_one_matrix():
    inventory, _ = take_inventory(on_meta("xlnet", n_layer=1))
    layouts = dict(zip((info.name for info in inventory.params), infer_layouts(inventory), strict=True))
    assert layouts["layer.0.rel_attn.q"] == "out_in"


@pytest.mark.composer
def test_holes_in_a_list_of_branches_are_no_sign_of_a_pipeline():
    import timm

    with torch.device("meta"):
        assert not plan(timm.create_model("hrnet_w18_small")).warnings


@pytest.mark.parametrize("name", ["adamw", "nadam", "decoupled_adamw", "prodigyopt.Prodigy"])
def test_a_plan_is_the_same_inside_the_meta_devices_context(name):
    with torch.device("meta"):
        model = torch.nn.Linear(64, 64)
        inside = plan(model, name=name).to_dict()
    assert inside == plan(model, name=name).to_dict()
