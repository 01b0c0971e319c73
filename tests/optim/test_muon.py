"""DecoupledMuon on its own, against torch's Muon and a float64 iteration on the singular values."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks import muon as benchmark
from benchmarks import muon_loss
from optfactory.optim import DecoupledMuon, _matrices

needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
CPU = torch.device("cpu")


def random(shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def first_update(grad, **options):
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad.clone()
    DecoupledMuon([param], lr=1.0, **options).step()
    torch.testing.assert_close(param.grad, grad, rtol=0, atol=0, equal_nan=True)
    return -param.detach()


def exact(matrix, adjust_lr_fn="match_rms_adamw"):
    outputs, inputs = matrix.shape
    scale = (
        max(1, outputs / inputs) ** 0.5 if adjust_lr_fn == "original" else 0.2 * max(outputs, inputs) ** 0.5
    )
    return scale * benchmark.exact_direction(matrix)


def distance(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def stepped(optimizer, steps):
    for step in steps:
        for at, param in enumerate(optimizer.param_groups[0]["params"]):
            param.grad = torch.empty_like(param).copy_(random(param.shape, 100 * step + at))
        optimizer.step()
    return optimizer


@needs_torchs
@pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.8},
        {"adjust_lr_fn": None, "ns_steps": 4, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 10.0},
    ],
)
def test_decoupled_muon_follows_torchs_muon_and_keeps_its_state(options, where):
    starts = [random(shape).to(where.device) for shape in [(24, 96), (96, 24), (32, 32), (24, 96), (1, 9)]]
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    mine = stepped(DecoupledMuon(ours, 0.1, 0.001, **options, backend=where.backend), range(4))
    other = stepped(torch.optim.Muon(theirs, 0.1, 0.01, **options), range(4))
    for start, found, expected in zip(starts, ours, theirs, strict=True):
        assert distance(found - start, expected - start) < 0.04
        torch.testing.assert_close(mine.state[found], other.state[expected])


@pytest.mark.parametrize("shape", [(530, 530), (530, 800), (800, 530)])
def test_products_in_bands_give_the_same_result(shape):
    grad = random(shape, dtype=torch.float64)
    torch.testing.assert_close(first_update(grad), exact(grad))


@needs_torchs
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spectrum", benchmark.SPECTRA)
def test_an_ill_conditioned_gradient_comes_out_as_accurately_as_in_torch(spectrum, dtype, monkeypatch):
    monkeypatch.setattr(_matrices, "product_dtype", lambda device: dtype)
    found = benchmark.accuracy(benchmark.optimizers(), (512, 128), spectrum, CPU)
    (error, largest), (torchs_error, torchs_largest) = found[benchmark.OURS], found["torch"]
    assert error < max(1.1 * torchs_error, 0.04)
    assert largest < torchs_largest + 0.04


def test_memory_order_autocast_and_maximize_change_only_what_they_should():
    grad = random((8, 4, 3, 3))
    plain = first_update(grad)
    assert distance(plain.flatten(1), exact(grad.flatten(1))) < 0.05
    assert torch.equal(first_update(grad.contiguous(memory_format=torch.channels_last)), plain)
    assert torch.equal(first_update(grad, maximize=True), -plain)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(first_update(grad), plain)


def test_an_idle_expert_stays_and_a_bad_one_spoils_no_other():
    grad = random((3, 8, 16))
    grad[0], grad[1, 0, 0] = 0, torch.nan
    update = first_update(grad, layout="experts_out_in")
    assert not update[0].any()
    assert distance(update[2], exact(grad[2])) < 0.05


def test_decay_follows_the_schedule_and_not_the_size_of_the_rate():
    param = nn.Parameter(torch.ones(4, 4))
    param.grad = torch.zeros(4, 4)
    optimizer = DecoupledMuon([param], lr=1e-3, weight_decay=0.1)
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full((4, 4), 0.95))


def test_bfloat16_weights_keep_updates_below_their_precision(where):
    def moved(rounding):
        param = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16, device=where.device))
        param.grad = grad.to(param)
        optimizer = DecoupledMuon([param], lr=1e-3, rounding=rounding, backend=where.backend)
        for _ in range(50):
            optimizer.step()
        return ((1 - param.detach().cpu().double()) * exact(grad)).sum() / exact(grad).square().sum()

    grad = random((64, 64))
    assert moved("stochastic") == pytest.approx(0.05, rel=0.1)
    assert moved("nearest") == 0


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, "bfloat16"), (torch.bfloat16, None), (torch.float16, "float32")],
)
def test_a_copy_and_a_loaded_optimizer_go_on_to_the_same_bits(dtype, state_dtype):
    params = [nn.Parameter(random((6, 16), dtype=dtype))]
    optimizer = stepped(DecoupledMuon(params, lr=0.1, split=[2, 4], state_dtype=state_dtype), range(2))
    loaded = DecoupledMuon(copy.deepcopy(params))
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    pickled = pickle.loads(pickle.dumps(optimizer))
    first, *others = (stepped(o, range(2, 4)).param_groups[0]["params"] for o in (optimizer, loaded, pickled))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def test_temporary_memory_does_not_grow_with_the_layers():
    def peak(layers):
        optimizer = stepped(DecoupledMuon([nn.Parameter(torch.zeros(16, 8192)) for _ in range(layers)]), [0])
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            optimizer.step()
        events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return torch.tensor(changes).cumsum(0).max()

    assert 0 < peak(64) <= 1.1 * peak(16)


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(6), {}, r"bad has shape \(6,\), so it is not a matrix"),
        (torch.ones(6, 2, 2), {}, "a convolution or a stack of experts. Give its group a layout"),
        (torch.ones(6, 2), {"layout": "experts_out_in"}, "needs 3 dimensions"),
        (torch.ones(6, 2), {"split": 4}, "6 outputs, which split 4 does not divide"),
        (
            torch.ones(6, 2),
            {"split": [4, 2], "layout": "in_out"},
            r"2 outputs, but split \[4, 2\] adds up to 6",
        ),
        (torch.ones(6, 2, dtype=torch.cfloat), {}, "is complex"),
    ],
)
def test_a_weight_that_does_not_fit_is_named_before_any_moves(tensor, options, message):
    good, bad = nn.Parameter(torch.ones(4, 4)), nn.Parameter(tensor)
    optimizer = DecoupledMuon([{"params": [("good", good)]}, {"params": [("bad", bad)], **options}])
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert good.eq(1).all()
    assert not optimizer.state


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("split", value) for value in (0, [], [2, 0], 1.5, True, "3")),
        *[("layout", "conv"), ("ns_steps", 0), ("ns_coefficients", (1, 2)), ("momentum", 1), ("eps", 0)],
        *[("adjust_lr_fn", "rms"), ("replicas", True)],
    ],
)
def test_a_bad_option_is_refused(key, value):
    with pytest.raises(ValueError, match=f"{key} must be"):
        DecoupledMuon([{"params": [nn.Parameter(torch.ones(2, 2))], key: value}])


def test_the_benchmarks_run_at_a_size_that_says_nothing_about_speed():
    makers = benchmark.optimizers()
    times = benchmark.time_steps(makers, [(8, 16)] * 2, seconds=0, device=CPU)
    assert {name: len(seconds) for name, seconds in times.items()} == dict.fromkeys(makers, 3)
    losses = muon_loss.held_out_losses("decoupled_muon", 1e-2, seed=0, steps=3)
    assert losses[-1] < losses[0]
