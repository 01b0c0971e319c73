"""The warning for chosen rows that get no gradient."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optfactory import ConfigWarning, build_optimizer
from tests.ranks import run_on_ranks

LAST_TWO = {"name": "sgd", "lr": 0.01, "train_only": {"rows": {"last": 2}}}


def warnings_in(model, optimizer, steps, token_in=lambda step: 1):
    """The step of each warning, with its text."""
    found = []
    for step in range(steps):
        model(torch.tensor([0, token_in(step)])).sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConfigWarning)
            optimizer.step()
        optimizer.zero_grad()
        found += [(step, str(warning.message)) for warning in caught if warning.category is ConfigWarning]
    return found


@pytest.mark.parametrize("sparse", [False, True])
def test_rows_that_no_token_reaches_are_warned_of_once(sparse):
    table = nn.Embedding(8, 2, sparse=sparse)
    ((step, text),) = warnings_in(table, build_optimizer(table, LAST_TWO), 410, lambda step: 5)
    assert step == 200
    assert "rows 6-7 of weight" in text


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("only_step", [0, 37, 199])
def test_one_rare_token_among_the_rows_is_enough(sparse, only_step):
    table = nn.Embedding(8, 2, sparse=sparse)
    assert not warnings_in(table, build_optimizer(table, LAST_TWO), 210, lambda step: 6 * (step == only_step))


@pytest.mark.parametrize(("token", "expected"), [(1, 1), (7, 0)])
def test_where_all_rows_train_those_with_a_scale_are_watched(token, expected):
    table = nn.Embedding(8, 2)
    optimizer = build_optimizer(table, {"name": "sgd", "param_groups": [{"rows": -1, "lr_scale": 10}]})
    assert len(warnings_in(table, optimizer, 210, lambda step: token)) == expected


def test_the_rows_of_each_stage_are_watched_from_its_start():
    table = nn.Embedding(8, 2)
    stages = [{"steps": 20, "train_only": {"rows": 1}}, {"train_only": {"rows": 7}}]
    ((step, text),) = warnings_in(table, build_optimizer(table, {"name": "sgd", "stages": stages}), 230)
    assert step == 220
    assert "rows 7 of weight" in text


def test_a_table_that_is_not_used_at_all_draws_no_warning_about_rows():
    model = nn.ModuleDict({"used": nn.Embedding(8, 2), "spare": nn.Embedding(8, 2)})
    assert not warnings_in(model.used, build_optimizer(model, LAST_TWO), 210, lambda step: 7)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def steps_that_run(operation, token):
    table, found = nn.Embedding(8, 2), []
    optimizer = build_optimizer(table, LAST_TWO)
    for step in range(110):
        table(torch.tensor([token])).sum().backward()
        with Operations() as seen:
            optimizer.step()
        found += [step] * (operation in seen.names)
    return found


def test_ordinary_steps_read_nothing_from_the_device():
    assert steps_that_run("_local_scalar_dense", token=1) == [4, 100]


def test_the_check_ends_once_a_row_is_reached():
    assert steps_that_run("any", token=7) == [0, 1, 2, 3, 4]


def warnings_on_a_rank(wrapper):
    """Rank 0 reads the token. Under FSDP2 the chosen rows are all on rank 1."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    counts = []
    for token in (5, 7):
        model = nn.Sequential(nn.Embedding(8, 2))
        if wrapper == "fsdp2":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = build_optimizer(model, LAST_TWO)
        model = nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model
        tokens = {150: token} if dist.get_rank() == 0 else {}
        counts.append(len(warnings_in(model, optimizer, 202, lambda step, at=tokens: at.get(step, 0))))
    return counts


@pytest.mark.sweep
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_ranks_agree_on_whether_the_rows_were_reached(wrapper):
    assert run_on_ranks(warnings_on_a_rank, wrapper) == [[1, 0], [1, 0]]
