"""Groups whose parameters a trainer has swapped."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from optfactory import ConfigWarning, build_optimizer
from tests.models import Decoder, fill_gradients, moved, weights
from tests.planning import names

pytestmark = pytest.mark.composer


def operated_on(**block):
    from composer.algorithms.low_precision_layernorm import apply_low_precision_layernorm
    from composer.core import Precision

    model = Decoder(1)
    optimizer = build_optimizer(model, {"name": "adamw", **block})
    apply_low_precision_layernorm(model, optimizers=optimizer, precision=Precision.AMP_BF16)
    return model, optimizer


def step(model, optimizer):
    before = weights(model)
    fill_gradients(model)
    optimizer.step()
    optimizer.zero_grad()
    return moved(model, before)


def test_stages_train_what_they_name():
    model, optimizer = operated_on(stages=[{"steps": 1, "train_only": "output"}, {"disable_grad": "output"}])
    assert [step(model, optimizer) for _ in range(2)] == [names("output", model), names("^(?!output)", model)]


def test_a_frozen_parameter_that_is_replaced_by_a_trainable_one_is_warned_of():
    model, optimizer = operated_on(disable_grad="^norm")
    with pytest.warns(ConfigWarning, match=r"which will train: norm\.weight, norm\.bias"):
        step(model, optimizer)


def test_state_comes_back_to_its_own_parameter():
    (model, optimizer), (new_model, new_optimizer) = operated_on(), operated_on()
    step(model, optimizer)
    set_optimizer_state_dict(new_model, new_optimizer, get_optimizer_state_dict(model, optimizer))
    for old, new in zip(model.parameters(), new_model.parameters(), strict=True):
        assert torch.equal(optimizer.state[old]["exp_avg"], new_optimizer.state[new]["exp_avg"])
