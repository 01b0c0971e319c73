"""Clipping where each rank has experts of its own, as plain tensors."""

import warnings

import pytest
import torch.distributed as dist

from optfactory import ConfigWarning, build_optimizer
from tests.models import Decoder, fill_gradients
from tests.ranks import run_on_ranks
from tests.runtime.experts import BOTH_EXPERTS, counted_loads


def every_case():
    warnings.simplefilter("error", ConfigWarning)
    for wrapper in ("ddp", "fsdp2"):
        assert counted_loads(wrapper) == BOTH_EXPERTS
    # An ignored weight with the same gradient everywhere is a copy that the program averages itself.
    for wrapper in ("ddp", "fsdp2", None):
        assert counted_loads(wrapper, loads=(3, 3)) == pytest.approx(3**2, rel=1e-4)
    with pytest.warns(ConfigWarning, match="copies of shared.0 will drift apart. They differ in expert.0. "):
        counted_loads(None)

    # Separate runs in one process group, of which one is shorter, neither warn nor wait for each other.
    model = Decoder(depth=1)
    optimizer = build_optimizer(model, {"name": "sgd", "clip_grad_norm": 1})
    for step in range((6, 3)[dist.get_rank()]):
        fill_gradients(model, 10 * dist.get_rank() + step)
        optimizer.step()


def test_experts_count_where_a_wrapper_names_them_and_draw_a_warning_otherwise():
    run_on_ranks(every_case)
