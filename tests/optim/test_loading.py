"""Saving and loading our own checkpoints."""

import copy

import pytest
import torch

from tests.optim.cases import VARIANTS, assert_same, copies, every_variant, maker, parameters, run, set_grads
from tests.ranks import run_on_ranks
from tests.saving import through_file

F32, BF16 = torch.float32, torch.bfloat16


@every_variant
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(F32, None), (BF16, None), (F32, "bfloat16"), (BF16, "float32")], ids=str
)
def test_a_resumed_run_goes_on_bit_for_bit(variant, dtype, state_dtype):
    unbroken = maker(variant)(parameters(dtype=dtype), state_dtype=state_dtype, backend="reference")
    resumed = maker(variant)(copies(run(unbroken, range(3))), lr=9.0, backend="reference")
    resumed.load_state_dict(through_file(unbroken.state_dict()))
    assert_same(resumed.state_dict()["state"], unbroken.state_dict()["state"])
    assert_same(run(resumed, range(3, 6)), run(unbroken, range(3, 6)))
    for state in unbroken.state.values():
        assert_same(unbroken._upgrade_state(state), state)


def test_one_back_end_resumes_anothers_run(device):
    first = maker("lionw")(parameters(dtype=BF16, device=device), backend="fused")
    second = maker("lionw")(copies(run(first, range(3))), backend="reference")
    second.load_state_dict(through_file(first.state_dict()))
    assert second.backend == "reference"
    assert_same(run(second, range(3, 6)), run(first, range(3, 6)))


def test_state_takes_the_memory_order_of_its_weight():
    saved = maker("lionw")(parameters([(2, 3, 4, 5)]))
    (param,) = copies(run(saved, [0]))
    param.data = param.data.to(memory_format=torch.channels_last)
    resumed = maker("lionw")([param], backend="fused")
    resumed.load_state_dict(through_file(saved.state_dict()))
    assert_same(run(resumed, [1]), run(saved, [1]))


def test_hooks_decide_what_is_loaded_and_see_the_result():
    source = maker("lionw")(parameters([(3,), (3,)]), state_dtype="bfloat16")
    wanted = [source.state[param] for param in reversed(run(source, [0]))]
    optimizer, seen = maker("lionw")(parameters([(3,), (3,)])), []
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: {**saved, "state": {1 - key: state for key, state in saved["state"].items()}}
    )
    optimizer.register_load_state_dict_post_hook(lambda _: seen.extend(optimizer.state.values()))
    optimizer.load_state_dict(source.state_dict())
    assert_same(seen, wanted)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"][2].pop("exp_avg_sq"), "lacks 'exp_avg_sq'"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(4)), "shape"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "size"),
        (lambda saved: saved["param_groups"].clear(), "number of parameter groups"),
    ],
)
def test_a_failed_load_changes_nothing(damage, message):
    source, optimizer = maker("adamw")(parameters(), lr=0.5), maker("adamw")(parameters())
    run(source, range(2))
    run(optimizer, [5])
    before, saved = copy.deepcopy(optimizer.state_dict()), through_file(source.state_dict())
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert not optimizer._optimizer_load_state_dict_pre_hooks


@every_variant
@pytest.mark.parametrize(("before", "after"), [(F32, BF16), (BF16, F32)], ids=str)
@pytest.mark.parametrize("steps_since", [0, 1])
def test_a_model_that_is_cast_between_steps_resumes_bit_for_bit(variant, before, after, steps_since):
    unbroken = maker(variant)(parameters(dtype=before))
    params = run(unbroken, range(2))
    torch.nn.ParameterList(params).to(after)
    resumed = maker(variant)(copies(run(unbroken, range(steps_since))))
    resumed.load_state_dict(through_file(unbroken.state_dict()))
    assert_same(run(resumed, range(3, 6)), run(unbroken, range(3, 6)))


def sharded_state(variant):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make(params):
        bare = maker(variant)(params)
        options = {key: value for key, value in bare.defaults.items() if key != "differentiable"}
        return ZeroRedundancyOptimizer(
            [{"params": params[:1]}, {"params": params[1:]}], type(bare), backend="reference", **options
        )

    def train(optimizer, params, steps):
        for step in steps:
            set_grads(params, step)
            optimizer.step()
        return params

    params = parameters()
    optimizer = make(params)
    twins = copies(train(optimizer, params, range(2)))
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    resumed = make(twins)
    resumed.load_state_dict(copy.deepcopy(saved[0]))
    return train(optimizer, params, range(2, 4)), train(resumed, twins, range(2, 4))


def all_sharded_states():
    return {variant: sharded_state(variant) for variant in VARIANTS}


def test_our_optimizers_train_and_resume_under_zero_redundancy_optimizer():
    for found in run_on_ranks(all_sharded_states):
        for variant, (unbroken, resumed) in found.items():
            expected = run(maker(variant)(parameters(), backend="reference"), range(4))
            assert_same(unbroken, expected)
            assert_same(resumed, expected)
