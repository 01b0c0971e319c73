"""Stochastic rounding to bfloat16, with a hash for each element and, beside eight-bit state, for each block."""

from functools import partial

import pytest
import torch
from torch import nn

from optfactory.optim import DecoupledAdamW, DecoupledLionW, DecoupledSGDW, _moments
from tests.optim.cases import assert_same, maker, parameters, run, set_grads

BF16 = torch.bfloat16
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def ones(size, device="cpu", dtype=BF16):
    param = nn.Parameter(torch.ones(size, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize(("rounding", "mean"), [("stochastic", 0.9), ("nearest", 1.0)])
def test_a_thousand_small_steps_add_up(device, rounding, mean):
    weight = ones(4096, device)
    optimizer = DecoupledLionW([weight], lr=1e-4, rounding=rounding)
    for _ in range(1000):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(mean, abs=1e-3)


def test_the_elements_walk_independently():
    weight = ones(20_000)
    optimizer = DecoupledLionW([weight], lr=2**-8 / 10)
    for _ in range(200):
        optimizer.step()
    falls = (1 - weight.detach().double()) * 2**8  # Binomial, if bits are fresh in every step.
    assert falls.var().item() == pytest.approx(200 * 0.1 * 0.9, rel=0.05)
    for distance in (1, 2, 256):
        assert torch.corrcoef(torch.stack([falls[distance:], falls[:-distance]]))[0, 1].abs() < 0.03


def test_a_slow_second_moment_keeps_moving_in_bfloat16():
    weight = ones(4096, dtype=torch.float32)
    optimizer = DecoupledAdamW([weight], betas=(0.9, 0.999), state_dtype="bfloat16")
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].float().mean().item() == pytest.approx(
        1 - 0.999**1000, rel=0.01
    )


@pytest.mark.parametrize("share", [0.02, 0.5, 0.85])
def test_the_chance_of_moving_is_the_share_of_the_gap(where, share):
    weight = ones(50_000, where.device)
    DecoupledSGDW([weight], lr=share * 2**-8, backend=where.backend).step()
    assert weight.unique().tolist() == [1 - 2**-8, 1]
    assert (weight < 1).float().mean().item() == pytest.approx(share, abs=0.006)


def test_nearest_rounds_as_torch_does_ties_included(where):
    (weight,) = parameters([(5000,)], BF16, where.device)
    set_grads([weight], 0)
    wanted = (weight.float() - weight.grad.float() / 2).to(BF16)
    DecoupledSGDW([weight], lr=0.5, rounding="nearest", backend=where.backend).step()
    assert_same(weight, wanted)


def test_a_weight_that_does_not_move_is_not_rounded_away(where):
    (weight,) = parameters([(5000,)], BF16, where.device)
    before = weight.detach().clone()
    run(DecoupledLionW([weight], lr=0, backend=where.backend), range(3))
    assert_same(weight, before)


def test_fused_and_reference_draw_the_same_bits(device):
    shapes = [(70_000,), (3,), (4, 5)]
    results = [
        run(maker("momentum")(parameters(shapes, BF16, device), backend=backend), range(3))
        for backend in ("fused", "reference")
    ]
    assert_same(*results)


def test_the_bits_do_not_depend_on_grouping_or_on_torchs_generator():
    torch.manual_seed(1)
    together = run(maker("adamw")(parameters(dtype=BF16)), range(5))
    torch.manual_seed(2)
    before = torch.get_rng_state()
    params = parameters(dtype=BF16)
    optimizer = maker("adamw")([{"params": [param]} for param in reversed(params)])
    for step in range(5):
        set_grads(params, step)
        optimizer.step()
    assert_same(params, together)
    assert_same(torch.get_rng_state(), before)


def test_tensors_of_one_size_draw_different_bits():
    weights = [ones(5000), ones(5000)]
    weights[1].data *= 0.75
    before = [weight.detach().clone() for weight in weights]
    DecoupledSGDW(weights, lr=2**-9).step()
    agree = (weights[0] < before[0]) == (weights[1] < before[1])
    assert agree.float().mean().item() == pytest.approx(0.5, abs=0.03)


def largest_correlation(samples):
    """Between any two columns."""
    return torch.corrcoef(samples.double().T).fill_diagonal_(0).abs().max().item()


@pytest.mark.parametrize("share", [0.02, 0.5, 0.85])
def test_each_place_in_a_block_moves_by_its_share_and_regardless_of_any_other(device, share):
    weight = ones((4096, 128), device)
    DecoupledLionW([weight], lr=share * 2**-8, state_dtype="int8").step()
    moved = (weight < 1).double()
    deviation = (share * (1 - share) / 4096) ** 0.5
    assert (moved.mean(0) - share).abs().max() < 4.5 * deviation
    assert moved.mean().item() == pytest.approx(share, abs=deviation / 3)
    assert largest_correlation(moved) < 0.12


def test_blocks_draw_fresh_bits_in_every_step_also_where_the_weights_stay_the_same(device):
    weight = ones((64, 256), device)
    optimizer = DecoupledLionW([weight], lr=2**-9, state_dtype="int8")
    moved = []
    for _ in range(64):
        weight.data.fill_(1)
        optimizer.step()
        moved.append(weight < 1)
    moved = torch.stack(moved)
    assert largest_correlation(moved.view(64, -1).T) < 0.08  # Between steps.
    assert largest_correlation(moved.view(64, 128, 128).transpose(1, 2).flatten(0, 1)) < 0.12  # And blocks.
    assert moved.sum(0).double().var().item() == pytest.approx(64 / 4, rel=0.05)


def test_a_weight_and_its_moments_share_their_bits_without_a_bias_in_any(device):
    """Each changes by less than its own precision in a step, so all their progress is made by rounding."""
    weights = [ones((64, 128), device, dtype) for dtype in (torch.float32, BF16)]
    groups = [{"params": [weights[0]]}, {"params": [weights[1]], "state_dtype": "int8"}]
    optimizer = DecoupledAdamW(groups, lr=1e-3, betas=(0.99, 0.999), weight_decay=0)
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        grad = (1 + torch.rand(64, 128, generator=generator)).to(device, BF16)
        for weight in weights:
            weight.grad = grad.to(weight.dtype)
        optimizer.step()
    exact, coded = (
        [1 - weight.float(), *(_moments.local_moment(optimizer.state[weight], key) for key in ADAM_MOMENTS)]
        for weight in weights
    )
    for found, wanted in zip(coded, exact, strict=True):
        assert (found / wanted).mean().item() == pytest.approx(1, abs=0.006)


def test_fused_and_reference_draw_the_same_bits_for_blocks_in_a_pack_and_alone(device):
    """A pack pads these rows to whole blocks."""
    shapes = [(3, 130), (5, 33), (2, 256), (4, 8, 3, 3)]
    make = partial(maker("momentum"), state_dtype="int8")
    fused, packed, alone = (parameters(shapes, BF16, device) for _ in range(3))
    optimizers = [make(fused, backend="fused"), make(packed, backend="reference")]
    optimizers += [make([param], backend="reference") for param in alone]
    for step in range(3):
        for params in (fused, packed, alone):
            set_grads(params, step)
        for optimizer in optimizers:
            optimizer.step()
    assert_same([packed, alone], [fused, fused])


def test_blocks_of_different_tensors_draw_different_bits(where):
    weights = [ones((128, 128), where.device) for _ in range(2)]
    weights[1].data *= 0.75
    DecoupledLionW(weights, lr=2**-9, state_dtype="int8", backend=where.backend).step()
    agree = (weights[0] < 1) == (weights[1] < 0.75)
    assert agree.float().mean().item() == pytest.approx(0.5, abs=0.03)
