"""Training some rows of a parameter."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from optfactory import ConfigError, build_optimizer, freeze, step_stats
from tests.models import fill_gradients, frozen_names, weights
from tests.planning import plan, refusal
from tests.ranks import run_on_ranks
from tests.runs import STEPS, Run, assert_equal, assert_same_weights, new_model, whole_weights

TABLE = "tok_embeddings.weight"
NAMES = ["adamw", "sgd", "adafactor", "decoupled_adamw", "decoupled_lionw", "clip_lion", "optimi.Lion"]


def moved_rows(run, steps, name=TABLE):
    before = whole_weights(run.model)[name]
    return (whole_weights(run.until(steps).model)[name] != before).any(1).nonzero().flatten().tolist()


def block(name, **keys):
    return {"name": name, "lr": 0.1, "weight_decay": 5e-4, **keys}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_held_rows_stay_bit_identical_decay_included(name, dtype):
    run = Run(
        block(name, train_only={"role": ["embedding", "head"], "rows": ["1-2", {"last": 1}]}),
        new_model(dtype, tied=True),
    )
    assert moved_rows(run, 3) == [1, 2, 31]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"disable_grad": {"modules": "output", "rows": "0-29"}}, [30, 31]),
        ({"disable_grad": {"modules": "output", "exclude": {"rows": 4}}}, [4]),
        ({"train_only": [{"modules": "output", "rows": 0}, {"modules": "output", "rows": 2}]}, [0, 2]),
        (
            {
                "train_only": {"modules": "output", "rows": "0-2"},
                "disable_grad": {"modules": "output", "rows": 1},
            },
            [0, 2],
        ),
        ({"param_groups": [{"modules": "output", "rows": {"first": 31}, "lr_scale": 0}]}, [31]),
    ],
)
def test_the_freezing_keys_combine_row_by_row(keys, expected):
    assert moved_rows(Run(block("adamw", **keys)), 1, "output.weight") == expected


def test_rows_can_be_unfrozen_and_follow_the_stages_through_a_resume():
    stages = [
        {"steps": 2, "enable_grad": {"modules": "output", "rows": 3}},
        {"enable_grad": {"modules": "output", "rows": 5}},
    ]

    def start():
        return Run(block("decoupled_adamw", stages=stages), new_model().requires_grad_(False))

    run = start()
    assert moved_rows(run, 2, "output.weight") == [3]
    resumed = start().load(run.save())
    assert moved_rows(run, STEPS, "output.weight") == [5]
    assert_same_weights(resumed.until(STEPS), run)


@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
def test_a_rules_scale_holds_for_its_rows_and_leaves_the_groups_alone(name):
    def moves(*rules):
        model = new_model(torch.float64)
        before, optimizer = (
            weights(model),
            build_optimizer(model, block(name, param_groups=[*rules, {"role": "head"}])),
        )
        fill_gradients(model)
        optimizer.step()
        assert len(optimizer.param_groups) == 2
        return model.output.weight - before["output.weight"]

    factors = torch.ones(32, 1, dtype=torch.float64)
    factors[:2], factors[2:4] = 0.5, 3
    rules = [{"role": "head", "rows": rows, "lr_scale": scale} for rows, scale in (("0-1", 0.5), ("1-3", 3))]
    torch.testing.assert_close(moves(*rules), factors * moves())


@pytest.mark.parametrize("name", ["sgd", "decoupled_sgdw"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_held_rows_do_not_count_in_the_clipped_norm(name, is_sparse):
    table = nn.Embedding(4, 4, sparse=is_sparse)
    cfg = {"name": name, "lr": 1, "train_only": {"rows": -1}, "clip_grad_norm": 1, "monitor_every": 1}
    optimizer = build_optimizer(table, cfg)
    table(torch.arange(4)).sum().backward()
    optimizer.step()
    assert [step_stats(optimizer)[key] for key in ("grad_norm", "update_norm/default")] == pytest.approx(
        [2, 1], rel=1e-5
    )


def test_our_optimizers_make_no_copy_of_the_table():
    table = nn.Embedding(128_000, 16)
    optimizer = build_optimizer(table, {"name": "decoupled_adamw", "train_only": {"rows": {"last": 4}}})
    fill_gradients(table)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < table.weight.nbytes / 100


def test_the_plan_counts_rows():
    found = plan(new_model(), train_only={"role": "embedding", "rows": {"last": 4}})
    totals = found.to_dict()["totals"]
    assert (
        totals["trainable"]["elements"],
        totals["trainable"]["percent"] + totals["frozen"]["percent"],
    ) == (32, 100)
    assert f"rows of {TABLE} that train: 28-31" in str(found)
    assert found != plan(new_model(), train_only={"role": "embedding", "rows": {"last": 3}})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"train_only": {"role": "head", "rows": 32}},
            "train_only.rows: '32' is out of range: output.weight has 32 rows",
        ),
        (
            {"param_groups": [{"role": "head", "rows": 1, "lr": 1}]},
            "param_groups[0].lr: lr cannot differ from row to row",
        ),
        ({"param_groups": [{"role": "head", "rows": 1}]}, "needs an lr_scale"),
        ({"disable_grad": [{"rows": 0}, {"exclude": {"rows": 0}}]}, "nothing is left to train"),
        ({"scope": {"rows": 0}}, "a scope holds whole parameters"),
    ],
)
def test_bad_rows_are_refused_with_the_model_unchanged(keys, words):
    model = new_model()
    assert words in refusal(model=model, **keys)
    with pytest.raises(ConfigError, match="only an optimizer can hold rows"):
        freeze(model, {"rows": 0})
    assert not frozen_names(model)


SHARDED = [
    block(name, train_only={"role": "head", "rows": "3,15-17"}, clip_grad_norm=0.01)
    for name in ("adamw", "decoupled_adamw")
]


def under_fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    return [
        whole_weights(Run(cfg, fully_shard(new_model(torch.float64), mesh=mesh)).until(3).model)
        for cfg in SHARDED
    ]


def test_under_fsdp_the_numbers_are_those_of_the_whole_tensor():
    first, second = run_on_ranks(under_fsdp)
    assert_equal(first, second)
    torch.testing.assert_close(
        first, [whole_weights(Run(cfg, new_model(torch.float64)).until(3).model) for cfg in SHARDED]
    )


def test_enabling_rows_of_what_is_trainable_already_is_warned_of():
    enable = {"enable_grad": {"modules": "output", "rows": 3}}
    assert "all rows of output.weight will train" in plan(**enable).warnings[0]
    assert not plan(**enable, train_only=enable["enable_grad"]).warnings
