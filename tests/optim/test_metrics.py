"""The methods that Composer's OptimizerMonitor calls."""

import pytest
import torch

from optfactory.optim import NoOp
from tests.optim.cases import maker, parameters, run


def report(optimizer, params):
    metrics = {}
    for index, param in enumerate(params):
        assert optimizer.report_per_parameter_metrics(param, str(index), metrics) is metrics
    return {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize("variant", ["lionw", "adamw", "amsgrad", "sgd", "momentum", "nesterov", "adalr"])
def test_the_update_is_the_step_just_taken_at_the_parameters_own_rate(variant):
    params = parameters([(50,), (50,)])
    optimizer = maker(variant)([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}])
    run(optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    before = [param.detach().clone() for param in params]
    metrics = report(optimizer, run(optimizer, [1]))
    for index, param in enumerate(params):
        assert metrics[f"l2_norm/update/{index}"] == pytest.approx(
            (param - before[index]).norm().item(), rel=0.01
        )
        assert metrics[f"l2_norm/param/{index}"] == pytest.approx(param.norm().item())
        assert metrics[f"l2_norm/grad/{index}"] == pytest.approx(param.grad.norm().item())


def test_a_slowed_parameter_reports_its_own_rate():
    optimizer = maker("adalr")(parameters([(4,)]), lr=1.0, lr_penalty=0.5, weight_decay=0)
    (param,) = run(optimizer, [0])
    optimizer.state[param]["outlier_timestamp"] = [0, 0]
    metrics = report(optimizer, [param])
    assert (metrics["layerwise_lr/0"], metrics["l2_norm/update/0"]) == (0.25, 0.5)


@pytest.mark.parametrize("make", [maker("adalr"), maker("clip"), NoOp])
def test_parameters_that_have_not_stepped_are_passed_over(make):
    ours, foreign = parameters([(2,), (2,)])
    ours.grad = foreign.grad = torch.ones(2)
    assert report(make([ours]), [ours, foreign]) == {}


def test_reducing_on_one_process_changes_nothing():
    optimizer = maker("clip")(parameters())
    metrics = {"l2_norm/grad/a": torch.tensor(3.0), "clipped_batches/a": torch.tensor(2.0)}
    reduced = optimizer.dist_reduce_metrics(optimizer.pre_reduce_metrics(dict(metrics)))
    assert reduced == metrics
