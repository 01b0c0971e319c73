"""DDP and FSDP2 on two real ranks, against one process. One launch runs all the scenarios."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from optfactory import all_stages_trainable, load_optimizer_state, plan_optimizer
from tests.ranks import run_on_ranks
from tests.runs import (
    STEPS,
    Run,
    assert_equal,
    batch,
    config,
    loss_of,
    mixed_config,
    new_model,
    whole_weights,
)
from tests.saving import through_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

CONFIGS = {"adamw": config(), "adalr_lion": config("adalr_lion"), "mixed": mixed_config(momentum=0.9)}
BY_SHAPE = {"name": "sgd", "param_groups": [{"role": "matrix", "lr": 1}, {"ndim": 1, "lr": 2}]}
CUTS = {"adamw": (0, 2, 3), "adalr_lion": (3,), "mixed": (5,)}
SPARSE = config("sgd", stages=[{"steps": 2, "disable_grad": "output"}, {}])


def exact_model():
    """In float64, the order in which gradients are added up is far below any real fault.

    It also spares FSDP2 the averaging reduction that it uses for float32, which torch 2.7's gloo takes for a sum.
    """
    return new_model(torch.float64)


def my_rows():
    return slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def replicated(cfg, model=None, **options):
    run = Run(cfg, model or exact_model(), my_rows())
    with all_stages_trainable(run.optimizer):
        run.model = DistributedDataParallel(run.model, **{"find_unused_parameters": True, **options})
    return run


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def sharded(cfg, model=None, **options):
    return Run(cfg, shard(model or exact_model(), **options), my_rows())


WRAPS = {"ddp": replicated, "fsdp": sharded}


def outcome(run):
    state = run.optimizer.state.values()
    norms = torch.tensor([norm for kept in state for norm in kept.get("moment_tracker", ())]).sort().values
    return {**whole_weights(run.model), "norms": norms}


def error_in(run):
    """What the first step raises, and whether it moved a weight."""
    before = whole_weights(run.model)
    with pytest.raises(RuntimeError) as caught:
        run.until(STEPS)
    after = whole_weights(run.model)
    return str(caught.value), any(not torch.equal(before[name], after[name]) for name in before)


def sparse_model():
    model = exact_model()
    model.tok_embeddings.sparse = True
    return model


def resumes(folder):
    found = {}
    for kind, wrap in WRAPS.items():
        for name, cfg in CONFIGS.items():
            found[kind, name, "unbroken"] = outcome(wrap(cfg).until(STEPS))
            run = wrap(cfg)
            for cut in CUTS[name]:
                run.until(cut).save_dcp(folder / f"{kind}-{name}-{cut}")
                run = wrap(cfg).load_dcp(folder / f"{kind}-{name}-{cut}")
            found[kind, name, "dcp"] = outcome(run.until(STEPS))
    found["ddp", "adamw", "torch.save"] = outcome(
        replicated(config()).load(replicated(config()).until(3).save()).until(STEPS)
    )
    for name in ("adamw", "adalr_lion"):
        for how, options in {"full": {}, "broadcast": {"broadcast_from_rank0": True}}.items():
            state = sharded(CONFIGS[name]).until(3).dcp_state(full_state_dict=True)
            if options and dist.get_rank():
                state["optimizer"] = {}
            run, options = sharded(CONFIGS[name]), StateDictOptions(full_state_dict=True, **options)
            set_model_state_dict(run.model, state["model"], options=options)
            set_optimizer_state_dict(run.model, run.optimizer, state["optimizer"], options=options)
            run.scheduler.load_state_dict(state["scheduler"])
            found["fsdp", name, how] = outcome(run.until(STEPS))
    return found


def variants():
    found = {"bucket views": outcome(replicated(config(), gradient_as_bucket_view=True).until(STEPS))}

    run = replicated(config())
    for step in range(STEPS):
        first, second = batch(step)[my_rows()].chunk(2)
        with run.model.no_sync():
            (loss_of(run.model, first) / 2).backward()
        (loss_of(run.model, second) / 2).backward()
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)
        run.scheduler.step()
    found["accumulation"] = outcome(run)

    run = Run(config(), DistributedDataParallel(exact_model(), find_unused_parameters=True), my_rows())
    found["wrapped before the build"] = outcome(run.until(STEPS))

    run = Run(config(), exact_model(), my_rows())
    garbage = [DistributedDataParallel(run.model)]
    garbage.append(garbage)
    del garbage
    with all_stages_trainable(run.optimizer):
        run.model = DistributedDataParallel(run.model, find_unused_parameters=True)
    found["after a discarded wrapper"] = outcome(run.until(STEPS))

    found["kept gathered"] = outcome(sharded(config(), reshard_after_forward=False).until(STEPS))

    alone, model = Run(config(), exact_model()).until(3), exact_model()
    model.load_state_dict(alone.model.state_dict())
    run = sharded(config(), model)
    run.optimizer.load_state_dict(through_file(alone.optimizer.state_dict()))
    run.scheduler.load_state_dict(alone.scheduler.state_dict())
    found["from one process"] = outcome(run.until(STEPS))
    return found


def mistakes():
    found = {}
    run = Run(config(), exact_model(), my_rows())
    run.model = DistributedDataParallel(run.model, find_unused_parameters=True)
    found["no all_stages_trainable"] = error_in(run)
    found["no find_unused_parameters"] = error_in(replicated(config(), find_unused_parameters=False))
    found["static graph"] = error_in(replicated(config(), static_graph=True))
    model = exact_model()
    model.output.requires_grad_(False)
    found["enable_grad"] = error_in(
        Run({"name": "sgd", "enable_grad": "output"}, DistributedDataParallel(model))
    )
    run = Run(config(), exact_model(), my_rows())
    shard(run.model)
    found["sharded after the build"] = error_in(run)
    return found


def others():
    bfloat16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float64)}
    whole = Run(config(), exact_model())
    parts = sharded(config()).until(3)
    load_optimizer_state(whole.optimizer, parts.optimizer.state_dict())
    return {
        "mixed precision": outcome(sharded(config("sgd", lr=0.5), new_model(), **bfloat16).until(STEPS)),
        "sparse": outcome(replicated(SPARSE, sparse_model()).until(STEPS)),
        "plan": plan_optimizer(shard(exact_model()), BY_SHAPE).to_dict(),
        "gathered state": whole.optimizer.state_dict()["state"],
    }


def scenarios(folder):
    return {"resumes": resumes(folder), "variants": variants(), "mistakes": mistakes(), "others": others()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_ranks(scenarios, folder)


def alone(cfg, model=None):
    return outcome(Run(cfg, model or exact_model()).until(STEPS))


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kind", WRAPS)
def test_a_staged_run_equals_one_process_and_so_do_the_adaptive_lions_norms(ranks, kind, name):
    first, second = (rank["resumes"][kind, name, "unbroken"] for rank in ranks)
    assert_equal(first, second)
    assert_close(first, alone(CONFIGS[name]))
    assert (len(first["norms"]) > 0) == (name == "adalr_lion")


def test_resumed_runs_equal_the_unbroken_ones_bit_for_bit(ranks):
    for rank in ranks:
        assert_equal(
            rank["resumes"], {key: rank["resumes"][(*key[:2], "unbroken")] for key in rank["resumes"]}
        )


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kind", WRAPS)
def test_saved_on_two_ranks_and_resumed_on_one(ranks, folder, kind, name):
    for cut in CUTS[name]:
        run = Run(CONFIGS[name], exact_model()).load_dcp(folder / f"{kind}-{name}-{cut}")
        assert_close(outcome(run.until(STEPS)), ranks[0]["resumes"][kind, name, "unbroken"])


def test_other_ways_to_wrap_and_train_equal_one_process(ranks):
    for rank in ranks:
        assert_close(rank["variants"], dict.fromkeys(rank["variants"], alone(config())))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no all_stages_trainable", "with optfactory.all_stages_trainable(optimizer):"),
        ("no find_unused_parameters", "It needs find_unused_parameters=True"),
        ("static graph", "no static_graph"),
        ("enable_grad", "while output.weight were frozen"),
        ("sharded after the build", "Build it after whatever replaces parameters: fully_shard"),
    ],
)
def test_a_mistake_stops_every_rank_before_a_weight_moves(ranks, mistake, words):
    for rank in ranks:
        message, has_moved = rank["mistakes"][mistake]
        assert words in message
        assert not has_moved


def test_a_wholly_frozen_unit_is_unfrozen_under_mixed_precision(ranks):
    found, expected = ranks[0]["others"]["mixed precision"], alone(config("sgd", lr=0.5), new_model())
    for name, start in whole_weights(new_model()).items():
        assert (found[name] - expected[name]).norm() <= 0.1 * (expected[name] - start).norm(), name


def test_sparse_gradients_under_ddp(ranks):
    assert_close(ranks[0]["others"]["sparse"], alone(SPARSE, sparse_model()))


def test_ndim_and_role_see_unsharded_shapes(ranks):
    assert ranks[1]["others"]["plan"] == plan_optimizer(exact_model(), BY_SHAPE).to_dict()


def test_sharded_state_is_gathered_for_a_whole_model(ranks):
    expected = Run(config(), exact_model()).until(3).optimizer.state_dict()["state"]
    assert_close(ranks[1]["others"]["gathered state"], expected)
