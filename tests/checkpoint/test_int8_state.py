"""Eight-bit state together with all else: stages, a recipe, rows, copies, checkpoints and ranks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from optfactory import ConfigError, ConfigWarning, all_stages_trainable, load_optimizer_state
from optfactory.optim import DecoupledAdamW
from optfactory.optim._moments import local_moment
from tests.models import Decoder, fill_gradients
from tests.ranks import run_on_ranks
from tests.runs import STEPS, Run, assert_equal, assert_same_weights, config, snapshot, whole_weights
from tests.saving import through_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

MUON = [{"role": "matrix", "optimizer": "decoupled_muon", "state_dtype": "int8"}]
BLOCKS = {
    "adamw": config("decoupled_adamw", state_dtype="int8", clip_grad_norm=0.5, monitor_every=2),
    "lion": config("decoupled_lionw_8b"),
    "clip_lion": config("clip_lion", state_dtype="int8"),
    "sgdw": config("decoupled_sgdw", momentum=0.9, state_dtype="int8"),
    "muon": config("decoupled_adamw", param_groups=MUON),
}
TABLE = "tok_embeddings.weight"


def new_run(block, dtype=torch.float32, wrap=lambda model: model):
    torch.manual_seed(0)
    return Run(block, wrap(Decoder(depth=2, width=40, vocabulary=33).to(dtype)))


def has_codes(run):
    return any(key.endswith("_codes") for state in run.optimizer.state.values() for key in state)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resume_is_exact_through_a_file_and_through_dcp(name, dtype, tmp_path):
    whole = new_run(BLOCKS[name], dtype).until(STEPS)
    assert has_codes(whole)
    for cut in (1, 3):
        first = new_run(BLOCKS[name], dtype).until(cut).save_dcp(tmp_path / str(cut))
        for resume in (Run.load, Run.load_dcp):
            source = first.save() if resume is Run.load else tmp_path / str(cut)
            resumed = resume(new_run(BLOCKS[name], dtype), source).until(STEPS)
            assert_same_weights(resumed, whole)
            assert snapshot(resumed) == snapshot(whole)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_as_its_original(duplicate):
    run = new_run(BLOCKS["lion"]).until(3)
    twin = copy.copy(run)
    twin.model, twin.optimizer, twin.scheduler = duplicate((run.model, run.optimizer, run.scheduler))
    assert_same_weights(twin.until(STEPS), run.until(STEPS))


def test_rows_train_as_they_do_in_the_whole_table_and_held_ones_stay():
    block = {"name": "decoupled_adamw", "lr": 0.1, "state_dtype": "int8"}
    start = whole_weights(new_run(block).model)[TABLE]
    found = []
    for rows in ({"rows": [0, "5-6"]}, {}):
        run = new_run(block | {"train_only": {"modules": "tok_embeddings", **rows}})
        for step in range(3):
            fill_gradients(run.model, step)
            run.optimizer.step()
        assert has_codes(run)
        found.append(whole_weights(run.model)[TABLE])
    assert (found[0] != start).any(1).nonzero().flatten().tolist() == [0, 5, 6]
    torch.testing.assert_close(found[0][[0, 5, 6]], found[1][[0, 5, 6]], rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ({}, {"state_dtype": "int8"}),
        ({"state_dtype": "int8"}, {}),
        ({"state_dtype": "int8"}, {"state_dtype": "bfloat16"}),
        ({"name": "adamw"}, {"state_dtype": "int8"}),
        ({"state_dtype": "int8"}, {"name": "adamw"}),
    ],
    ids=str,
)
def test_load_optimizer_state_converts_between_state_dtypes(saved_as, loaded_as):
    old, new = (new_run({"name": "decoupled_adamw"} | keys) for keys in (saved_as, loaded_as))
    saved = through_file(old.until(2).optimizer.state_dict())
    untouched = copy.deepcopy(saved)
    load_optimizer_state(new.optimizer, saved)
    assert_equal(saved["state"], untouched["state"])
    assert has_codes(new) == (loaded_as.get("state_dtype") == "int8")
    for before, after in zip(old.model.parameters(), new.model.parameters(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            wanted = local_moment(old.optimizer.state[before], key).float()
            found = local_moment(new.optimizer.state[after], key).float()
            torch.testing.assert_close(found, wanted, rtol=0.13, atol=1e-9)
    assert {int(state["step"]) for state in new.until(1).optimizer.state.values()} == {3}


@pytest.mark.parametrize("name", ["decoupled_lionw", "lion", "clip_lion", "decoupled_sgdw"])
@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_state_without_a_count_of_steps_converts_too(name, state_dtype):
    block = {"name": name, "lr": 0.01} | ({"momentum": 0.9} if "sgd" in name else {})
    saved = through_file(new_run(block).until(2).optimizer.state_dict())
    narrow = block | {
        "state_dtype": state_dtype,
        "param_groups": [{"role": "head", "state_dtype": "float32"}],
    }
    first, second = new_run(narrow), new_run(narrow)
    report = load_optimizer_state(first.optimizer, saved)
    assert (report.fresh, report.dropped) == ((), ())
    assert load_optimizer_state(second.optimizer, first.until(1).optimizer.state_dict()) == report


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_lionw"])
@pytest.mark.parametrize(("saved_as", "loaded_as"), [(None, "int8"), ("int8", None)])
def test_a_partial_dcp_load_across_state_dtypes_is_refused(name, saved_as, loaded_as, tmp_path):
    old, new = (new_run({"name": name, "state_dtype": dtype}) for dtype in (saved_as, loaded_as))
    dcp.save(get_optimizer_state_dict(old.model, old.until(2).optimizer), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(new.model, new.optimizer)
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ConfigError, match="another state_dtype"):
        set_optimizer_state_dict(new.model, new.optimizer, state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), "lacks exp_avg"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()), "cast to torch.float32"),
        (
            lambda state: state.update(exp_avg_scales=state["exp_avg_scales"][1:]),
            r"\(32, 1\), where \(33, 1\)",
        ),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].byte()), "cast to torch.uint8"),
    ],
)
def test_damaged_codes_are_refused_and_nothing_changes(damage, message):
    run = new_run({"name": "decoupled_adamw", "state_dtype": "int8"}).until(1)
    saved, before = through_file(run.optimizer.state_dict()), snapshot(run)
    damage(saved["state"][0])
    with pytest.raises(ConfigError, match=message):
        run.optimizer.load_state_dict(saved)
    assert snapshot(run) == before


def test_a_moment_that_is_not_finite_is_reported():
    run = new_run({"name": "decoupled_lionw_8b"})
    fill_gradients(run.model)
    run.model.output.weight.grad[0, 0] = torch.nan
    with pytest.warns(ConfigWarning, match=r"exp_avg is not finite for output\.weight"):
        run.until(5)


def test_an_old_llm_foundry_block_builds_and_its_checkpoint_loads():
    block = {"name": "decoupled_lionw_8b", "lr": 5e-6, "betas": [0.9, 0.95], "weight_decay": 0.0}
    with pytest.warns(ConfigWarning, match="(error_correction|compress_state_dict) has no effect"):
        run = new_run(block | {"error_correction": True, "compress_state_dict": False})
    params = list(run.model.parameters())
    group = {"lr": 5e-6, "initial_lr": 5e-6, "betas": (0.9, 0.95), "weight_decay": 0.0, "fused": True}
    states = {at: {"exp_avg": torch.ones_like(param).bfloat16()} for at, param in enumerate(params)}
    run.optimizer.load_state_dict({"state": states, "param_groups": [group | {"params": list(states)}]})
    assert has_codes(run)
    assert all(local_moment(run.optimizer.state[param], "exp_avg").eq(1).all() for param in params)
    assert not has_codes(new_run(block | {"quantize": False}).until(1))


# Ranks. All take the same batch, so that they agree with one process to the bit.


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def whole_state(run):
    return {
        (name, key): value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, param in run.model.named_parameters()
        for key, value in run.optimizer.state.get(param, {}).items()
    }


def column_shards(width, place=lambda tensor: tensor):
    generator = torch.Generator().manual_seed(0)
    param = nn.Parameter(place(torch.zeros(3, width)))
    optimizer = DecoupledAdamW([param], lr=1, state_dtype="int8")
    for _ in range(3):
        param.grad = place(torch.randn(3, width, generator=generator))
        optimizer.step()
    return whole_weights(nn.ParameterList([param]))["0"], "exp_avg_codes" in optimizer.state[param]


SHARDED = {
    "adamw": config("decoupled_adamw", state_dtype="int8"),
    "muon": BLOCKS["muon"],
}


def on_two_ranks(folder, full):
    found = {}
    for name, block in SHARDED.items():
        run = new_run(block, torch.float64, shard).until(3).save_dcp(folder / name)
        found[name, "saved"] = whole_state(run)
        found[name, "sharded"] = whole_weights(run.until(STEPS).model)
        resumed = new_run(block, torch.float64, shard).load_dcp(folder / name).until(STEPS)
        found[name, "resumed"] = whole_weights(resumed.model)
        run = new_run(block)
        run.rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        with all_stages_trainable(run.optimizer):
            run.model = DistributedDataParallel(run.model, find_unused_parameters=True)
        found[name, "ddp"] = whole_weights(run.until(STEPS).model), whole_state(run)
    for name, saved in full.items():
        run = new_run(SHARDED["adamw"], torch.float64, shard)
        load_optimizer_state(run.optimizer, saved)
        found["from", name] = whole_state(run)
    mesh = init_device_mesh("cpu", (2,))
    for width in (512, 300):
        found["columns", width] = column_shards(width, lambda t: distribute_tensor(t, mesh, [Shard(1)]))
    return found


def on_three_ranks(folder):
    runs = {
        name: new_run(block, torch.float64, shard).load_dcp(folder / name) for name, block in SHARDED.items()
    }
    return {name: whole_state(run) for name, run in runs.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("int8")


@pytest.fixture(scope="module")
def full():
    blocks = {"int8": SHARDED["adamw"], "float32": config("decoupled_adamw")}
    return {
        name: new_run(block, torch.float64).until(3).save()["optimizer"] for name, block in blocks.items()
    }


@pytest.fixture(scope="module")
def ranks(folder, full):
    return run_on_ranks(on_two_ranks, folder, full)


@pytest.mark.parametrize("name", SHARDED)
def test_ddp_ranks_stay_equal_and_fsdp2_trains_and_resumes_as_one_process(ranks, name):
    assert_equal(*(rank[name, "ddp"] for rank in ranks))
    alone = whole_weights(new_run(SHARDED[name], torch.float64).until(STEPS).model)
    torch.testing.assert_close(ranks[0][name, "sharded"], alone)
    assert_equal(ranks[0][name, "resumed"], ranks[0][name, "sharded"])


def test_a_dcp_checkpoint_of_two_ranks_loads_on_one_and_on_three(ranks, folder):
    three = run_on_ranks(on_three_ranks, folder, world_size=3)[0]
    for name, block in SHARDED.items():
        alone = new_run(block, torch.float64).load_dcp(folder / name)
        assert has_codes(alone)
        assert_equal(whole_state(alone), ranks[0][name, "saved"])
        assert_equal(three[name], ranks[0][name, "saved"])


def test_a_whole_checkpoint_in_either_dtype_loads_into_shards(ranks, full):
    for name, saved in full.items():
        alone = new_run(SHARDED["adamw"], torch.float64)
        load_optimizer_state(alone.optimizer, saved)
        assert_equal(ranks[1]["from", name], whole_state(alone))


@pytest.mark.parametrize(("width", "is_coded"), [(512, True), (300, False)])
def test_shards_across_rows_take_codes_only_where_they_cut_no_block(ranks, width, is_coded):
    (found, has_them), (alone, _) = ranks[0]["columns", width], column_shards(width)
    assert has_them == is_coded
    assert (found - alone).norm() < 0.1 * alone.norm()
