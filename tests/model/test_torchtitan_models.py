"""The roles in every flavor of every model of torchtitan, and the command line's ways to name one."""

import importlib
import json
import pkgutil
import re
from pathlib import Path

import pytest
from torch import nn

from tests.integrations.titan import IS_0_3  # It must come before torchtitan.

# isort: split
import torchtitan.models
from torchtitan.models.common.moe import MoE

from optfactory import ConfigError, plan_optimizer
from optfactory._cli import main
from optfactory._model.from_torchtitan import flavors_of
from optfactory._model.inventory import take_inventory
from optfactory._model.layouts import infer_layouts
from optfactory._model.loading import load_model

MUON = Path(__file__).parents[2] / "yamls" / "muon.yaml"
FAMILIES = sorted(
    {each.name for each in pkgutil.iter_modules(torchtitan.models.__path__) if each.ispkg}
    - {"base", "common"}
)
# The name of this gate's class, NormPreservingResidualConnection, misleads.
TAKEN_FOR_A_NORM = re.compile(r"_residual\.gate$")


def by_class(model):
    """The roles that torchtitan's own classes and members tell."""
    expected = {role: set() for role in ("head", "norm", "embedding", "router", "expert")}
    for module in model.modules():
        if isinstance(module, MoE):
            expected["router"].update(module.router.parameters())
            expected["expert"].update(module.routed_experts.parameters())
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm) or re.search(
            r"RMSNorm|LayerNorm", type(module).__name__
        ):
            expected["norm"].update(module.parameters(recurse=False))
        elif isinstance(module, nn.Embedding):
            expected["embedding"].update(module.parameters())
    expected["head"].update(
        (model.lm_head if hasattr(model, "lm_head") else model.final_layer.linear).parameters()
    )
    return expected


@pytest.mark.parametrize("family", FAMILIES)
def test_roles_and_layouts_in_every_flavor(family):
    flavors = flavors_of(importlib.import_module(f"torchtitan.models.{family}"))
    assert flavors
    for flavor in flavors:
        model = load_model(f"torchtitan:{family}/{flavor}")
        (inventory, params), expected = take_inventory(model), by_class(model)
        for at, (info, param, layout) in enumerate(
            zip(inventory.params, params, infer_layouts(inventory), strict=True)
        ):
            found = info.roles | {role for role in ("router", "expert") if at in inventory.marks[role]}
            wanted = {role for role, members in expected.items() if param in members}
            wanted |= {"norm"} if TAKEN_FOR_A_NORM.search(info.name) else set()
            wanted |= {"embedding"} if re.search(r"pos\w*_embed|patch_embed|\.ape$", info.name) else set()
            assert param.is_meta
            assert found & expected.keys() == wanted, (flavor, info.name)
            if "matrix" in found and "_ConvNd" not in info.module_types:
                # torchtitan keeps outputs and inputs last, whatever it stacks before them.
                stacked = ["out_in", "experts_out_in", "experts_parts_out_in"]
                assert layout == stacked[param.ndim - 2], (flavor, info.name)
        if hasattr(model, "layers"):
            assert inventory.stacks["layers"] == len(model.layers)
        if "debug" in flavor:
            assert plan_optimizer(model, MUON).warnings == ()


def a_run():
    recipes = (
        "torchtitan.models.llama3.config_registry" if IS_0_3 else "torchtitan_recipes.tests.models.llama3"
    )
    return importlib.import_module(recipes).llama3_debugmodel()


@pytest.mark.parametrize("model", ["torchtitan:llama3/debugmodel", f"{__name__}:a_run"])
def test_explain_takes_a_flavor_or_the_function_that_makes_a_runs_config(model, capsys):
    assert main(["explain", str(MUON), "--model", model, "--json"]) == 0
    assert "layers.5.attention.wo.weight" in json.dumps(json.loads(capsys.readouterr().out))


def test_settings_reach_the_familys_function():
    model = load_model("torchtitan:llama3/debugmodel", settings={"attn_backend": "flex"})
    other = load_model("torchtitan:llama3/debugmodel", settings={"attn_backend": "varlen"})
    assert [type(each.layers["0"].attention.inner_attention).__name__[:4] for each in (model, other)] == [
        "Flex",
        "Varl",
    ]


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("torchtitan:lama3/8B", "Did you mean 'llama3'"),
        ("torchtitan:llama3/7B", "It has debugmodel, .*8B"),
        ("torchtitan:llama3", "It has debugmodel, .*8B"),
    ],
)
def test_a_wrong_name_is_answered_with_the_right_ones(reference, words):
    with pytest.raises(ConfigError, match=words):
        load_model(reference)
