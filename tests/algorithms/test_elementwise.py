import pytest
import torch

from optfactory._algorithms.registry import find_class
from optfactory._algorithms.traits import traits_of
from optfactory._problems import Place

ELEMENTWISE = [
    "adamw",
    "sgd",
    "rmsprop",
    "nadam",
    "lion",
    "decoupled_lionw",
    "decoupled_adamw",
    "decoupled_sgdw",
]
ELEMENTWISE += ["lion_pytorch.Lion", "schedulefree.AdamWScheduleFree"]
WHOLE = ["adafactor", "adalr_lion", "clip_lion", "pytorch_optimizer.Lamb", "pytorch_optimizer.LARS"]
WHOLE += ["muon"] if hasattr(torch.optim, "Muon") else []


@pytest.mark.parametrize("lr", [1e-7, 1e-3])
@pytest.mark.parametrize("name", ELEMENTWISE + WHOLE)
def test_a_trial_tells_which_algorithms_need_whole_tensors(name, lr):
    random_state = torch.get_rng_state()
    traits = traits_of(find_class(name, Place())[1], {"lr": lr, "weight_decay": 1e-4}, {})
    assert traits.is_elementwise == (name in ELEMENTWISE)
    assert torch.equal(torch.get_rng_state(), random_state)
