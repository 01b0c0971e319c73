"""Joining tensors, and stepping contiguous copies of them, change no bit."""

import pytest
import torch

from optfactory import optim
from optfactory.optim import _slices
from optfactory.optim._kernels import reference
from tests.optim.cases import assert_same, every_variant, maker, parameters, run, set_grads

SHAPES = [(7, 5), (33,), (), (0, 40), (3, 165), (2, 128), (4, 5, 3, 3), (40, 200), (9, 32), (6, 8, 2, 2)]


def after_some_steps(make, dtype, memory_format=torch.contiguous_format, **options):
    """Two groups, and parameters whose counts of steps differ."""
    params = parameters(SHAPES, dtype)
    for param in params:
        param.data = param.data.contiguous(memory_format=memory_format) if param.ndim == 4 else param.data
    optimizer = make([{"params": params[::2]}, {"params": params[1::2], "lr": 0.03}], **options)
    set_grads(params[3:], 9)
    optimizer.step()
    states = [optimizer.state[param] for param in run(optimizer, range(3))]
    return params, [{key: value for key, value in state.items() if "tracker" not in key} for state in states]


@every_variant
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, None), (torch.float64, None), (torch.bfloat16, "int8")],
    ids=str,
)
def test_a_pack_steps_each_tensor_as_if_it_were_alone(variant, dtype, state_dtype, monkeypatch):
    options = {"state_dtype": state_dtype, "backend": "reference", "memory_format": torch.channels_last}
    monkeypatch.setattr(_slices, "ELEMENTS", 128 * 40)  # For several packs, and a tensor too large for any.
    joined = after_some_steps(maker(variant), dtype, **options)
    monkeypatch.setattr(reference, "_MOST_BLOCKS_TO_JOIN_ON_A_CPU", 0)
    assert_same(joined, after_some_steps(maker(variant), dtype, **options))


@pytest.mark.parametrize("elements", [128, 1 << 19])
@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("cls", [optim.DecoupledAdamW, optim.DecoupledClipLion])
def test_int8_state_of_channels_last_weights_is_that_of_contiguous_ones(cls, backend, elements, monkeypatch):
    monkeypatch.setattr(_slices, "ELEMENTS", elements)
    options = {"state_dtype": "int8", "backend": backend}
    found = after_some_steps(cls, torch.float32, torch.channels_last, **options)
    assert not found[0][6].is_contiguous()
    assert_same(found, after_some_steps(cls, torch.float32, **options))
