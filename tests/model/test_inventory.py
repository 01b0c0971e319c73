"""Names, ties and shapes, with and without wrappers."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from optfactory._model.inventory import named_parameters, take_inventory
from optfactory._model.wrappers import clean_name
from tests.ranks import run_on_ranks


def small_model():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(10, 4),
            "layers": nn.ModuleList(
                nn.ModuleDict({"module": nn.Linear(4, 4), "ln": nn.LayerNorm(4)}) for _ in range(2)
            ),
            "out": nn.Linear(4, 10),
        }
    )
    model.out.weight = model.embed.weight
    return model


def by_name(model):
    return {name: info for info in take_inventory(model)[0].params for name in info.names}


def test_parameters_come_once_each_in_model_order():
    model = small_model()
    inventory, params = take_inventory(model)
    assert list(map(id, params)) == list(map(id, model.parameters()))
    assert [info.name for info in inventory.params] == [name for name, _ in model.named_parameters()]
    assert list(named_parameters(model)) == list(model.state_dict())


def test_a_tie_is_one_parameter_with_the_facts_of_both_names():
    info = by_name(small_model())["out.weight"]
    assert info.names == ("embed.weight", "out.weight")
    assert info.roles == {"embedding", "head"}
    assert {"Embedding", "Linear"} <= info.module_types


def test_a_shared_block_lies_at_each_of_its_places():
    model = small_model()
    model.layers[1] = model.layers[0]
    assert [block.path for block in by_name(model)["layers.1.ln.bias"].blocks] == ["layers.0", "layers.1"]


def test_a_module_that_refers_back_to_its_parent_is_walked_once():
    model = small_model()
    model.layers[0].parent = model
    assert take_inventory(model)[0].params == take_inventory(small_model())[0].params


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper, nn.DataParallel])
def test_wrappers_at_any_depth_change_nothing(wrap):
    model = small_model()
    before = take_inventory(model)[0]
    model.layers[0] = wrap(checkpoint_wrapper(model.layers[0]))
    model.out = wrap(model.out)
    assert take_inventory(wrap(model))[0] == before
    assert "layers.0.module.weight" in named_parameters(wrap(model))


def test_a_parameter_set_on_a_wrapper_is_kept():
    model = nn.DataParallel(nn.Linear(2, 2))
    model.temperature = nn.Parameter(torch.ones(()))
    assert list(named_parameters(model)) == ["temperature", "weight", "bias"]


def test_clean_name_drops_whole_wrapper_segments_only():
    saved = "_orig_mod.module._fsdp_wrapped_module.my_orig_mod._checkpoint_wrapped_module.weight"
    assert clean_name(saved) == "module.my_orig_mod.weight"


def compare_sharded_inventories():
    plain = take_inventory(small_model())[0]
    assert take_inventory(nn.parallel.DistributedDataParallel(small_model()))[0] == plain

    model, options = small_model(), {"use_orig_params": True, "device_id": torch.device("cpu")}
    model.layers[0] = FullyShardedDataParallel(model.layers[0], **options)
    model = FullyShardedDataParallel(model, **options)
    assert all(param.ndim == 1 for param in model.parameters())
    assert take_inventory(model)[0] == plain

    model, mesh = nn.Sequential(small_model()), init_device_mesh("cpu", (2,))
    plain = take_inventory(model)[0]
    fully_shard(model[0].layers[0].module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert take_inventory(model)[0] == plain


def test_sharding_over_two_ranks_changes_nothing():
    run_on_ranks(compare_sharded_inventories)


def test_the_model_is_only_read():
    model = small_model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("forward ran"))
    before = copy.deepcopy(model)
    take_inventory(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [vars(module).keys() for module in model.modules()] == [vars(m).keys() for m in before.modules()]


def test_a_model_without_parameters_has_an_empty_inventory():
    inventory, params = take_inventory(nn.Sequential(nn.ReLU()))
    assert (inventory.params, inventory.stacks, params) == ((), {}, [])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_traced_model_keeps_its_names_and_stack():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    inventory = take_inventory(torch.jit.trace(model, torch.ones(2)))[0]
    assert [info.name for info in inventory.params] == list(model.state_dict())
    assert inventory.stacks == {"": 2}


def test_lazy_layers_have_their_roles_before_their_shapes():
    infos = by_name(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)))
    assert [infos[f"{number}.weight"].roles for number in range(3)] == [{"matrix"}, {"norm"}, {"head"}]
    assert infos["0.weight"].shape == (0,)


def test_integer_weights_are_not_differentiable():
    model = small_model()
    model.layers[0].module.weight = nn.Parameter(torch.zeros(8, 1, dtype=torch.uint8), requires_grad=False)
    info = by_name(model)["layers.0.module.weight"]
    assert (info.dtype, info.differentiable, info.roles) == ("uint8", False, {"matrix"})


def test_a_parametrized_weight_belongs_to_its_layer():
    model = small_model()
    nn.utils.parametrizations.weight_norm(model.layers[0].module)
    infos = by_name(model)
    magnitude, direction = (infos[f"layers.0.module.parametrizations.weight.original{i}"] for i in (0, 1))
    assert (magnitude.roles, direction.roles) == (set(), {"matrix"})
    assert "Linear" in direction.module_types


def test_adapters_take_the_role_of_the_layer_they_adapt():
    model = small_model()
    model.last = nn.Linear(4, 10)
    config = peft.LoraConfig(r=1, target_modules=["embed", "module"], modules_to_save=["last"])
    inventory = take_inventory(peft.get_peft_model(model, config))[0]
    assert inventory.stacks == {"base_model.model.layers": 2}
    trained = {
        (info.name.split(".")[2], *sorted(info.roles)) for info in inventory.params if info.requires_grad
    }
    assert trained == {
        ("embed", "embedding"),
        ("layers", "matrix"),
        ("last", "head"),
        ("last", "bias", "head"),
    }
