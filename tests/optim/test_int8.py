"""Eight-bit moments: their size, and the gradients that break other quantised optimizers."""

import pytest
import torch
from torch import nn

from optfactory import optim
from optfactory.optim import _moments, _slices
from optfactory.optim._kernels.table import CHUNK
from tests.optim.cases import VARIANTS, assert_same, maker, parameters, run, set_grads
from tests.optim.conftest import Where

CODED_VARIANTS = [variant for variant in VARIANTS if variant != "sgd"]
SHAPES = [(3, 128), (2, 300), (5, 33), (4, 8, 3, 3), (2, 3, 64), (200,), (40, 8), (0, 64)]


def moment(optimizer, param, key="exp_avg_sq"):
    return _moments.local_moment(optimizer.state[param], key).float()


def pair_of_runs(where, gradients, **options):
    """Two AdamWs that start at zero and take the same gradients: with float32 state, and with codes."""
    params = [nn.Parameter(torch.zeros(gradients[0].shape, device=where.device)) for _ in range(2)]
    groups = [
        {"params": [p], "state_dtype": name} for p, name in zip(params, ("float32", "int8"), strict=True)
    ]
    optimizer = optim.DecoupledAdamW(groups, lr=1.0, weight_decay=0, backend=where.backend, **options)
    for grad in gradients:
        for param in params:
            param.grad = grad.to(where.device)
        optimizer.step()
    return optimizer, *params


def noise(steps, *shape):
    return torch.randn(steps, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("variant", CODED_VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_and_reference_write_the_same_codes(device, variant, dtype):
    results = []
    for backend in ("fused", "reference"):
        optimizer = maker(variant)(parameters(SHAPES, dtype, device), state_dtype="int8", backend=backend)
        params = run(optimizer, [0])
        key = optimizer._formula(optimizer.param_groups[0]).moments[-1]
        results.append(
            torch.cat([t.float().flatten() for p in params for t in (p, moment(optimizer, p, key))])
        )
    # A difference in float32's last place now and then tips a rounding.
    assert (~torch.isclose(*results)).sum() <= 2


def test_fused_and_reference_agree_across_chunks_and_slices(device, monkeypatch):
    monkeypatch.setattr(_slices, "ELEMENTS", 1000)
    shapes = [(CHUNK // 256 + 3, 130), (2, CHUNK + 48), (3, 700, 5)]
    results = []
    for backend in ("fused", "reference"):
        optimizer = maker("momentum")(parameters(shapes, device=device), state_dtype="int8", backend=backend)
        results.append((run(optimizer, range(2)), optimizer.state_dict()["state"]))
    assert_same(*results)


@pytest.mark.parametrize("variant", ["momentum", "amsgrad"])
@pytest.mark.parametrize("odd", [0.0, 1e-15, torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # NumPy, under Triton's interpreter
def test_fused_and_reference_agree_where_odd_values_come_between_ordinary_blocks(device, variant, odd):
    """The CPU kernel picks its way through a block by its old codes and by its new moments."""
    results = []
    for backend in ("fused", "reference"):
        params = parameters([(4, 512), (3, 300)], device=device)
        optimizer = maker(variant)(params, state_dtype="int8", backend=backend)
        for step in range(4):
            set_grads(params, step)
            for param in params:
                param.grad[0, 130] = odd  # From the start.
                if step < 2:
                    param.grad[1, :128] = 0
                if step == 2:
                    param.grad[2, 140] = odd  # In a block that was ordinary.
            optimizer.step()
        keys = optimizer._formula(optimizer.param_groups[0]).moments
        results.append(torch.cat([moment(optimizer, p, key).flatten() for p in params for key in keys]))
    for is_odd in (torch.isnan, torch.isinf, torch.logical_not):
        assert_same(*map(is_odd, results))
    assert torch.isclose(*results, equal_nan=True).float().mean() > 0.995  # Some roundings tip, as above.


@pytest.mark.parametrize(("variant", "limit"), [("adamw", 2.15), ("lionw", 1.08), ("momentum", 1.08)])
def test_the_state_takes_little_more_than_a_byte_for_each_moment_also_on_disk(variant, limit, tmp_path):
    params = parameters([(768, 768), (768,), (768, 3072), (3072,)])
    optimizer = maker(variant)(params, state_dtype="int8")
    run(optimizer, [0])
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    tensors = [
        value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    in_memory = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert in_memory < (tmp_path / "state.pt").stat().st_size < limit * sum(map(torch.numel, params))


@pytest.mark.parametrize("decades", [7, 12, 18])
def test_gradients_decades_apart_in_one_block_never_blow_the_update_up(where, decades):
    sizes = torch.logspace(0, -decades, 128)
    _, exact, coded = pair_of_runs(where, (noise(20, 16, 128) + 1) * sizes, eps=1e-30)
    ratios = coded.mean(0) / exact.mean(0)
    assert ratios.max() < 1.1
    assert ratios[sizes > 1e-7].min() > 0.9
    assert coded.abs().max() < 1.25 * exact.abs().max()


@pytest.mark.parametrize(("decades", "least", "most"), [(0, 0, 0.005), (7, 0.02, 0.04)])
def test_the_noise_of_a_slow_second_moment_makes_steps_a_little_larger(decades, least, most):
    """The moment has no bias, but the step divides by its root, which adds 3/8 of its relative variance."""
    gradients = (noise(600, 32, 128) + 1) * torch.logspace(0, -decades, 128)
    where = Where("auto", "cpu")
    optimizer, exact, coded = pair_of_runs(where, gradients, betas=(0.9, 0.999), eps=1e-30)
    ratios = moment(optimizer, coded) / moment(optimizer, exact)
    assert ratios.mean().item() == pytest.approx(1, abs=0.015)
    excess = ratios.rsqrt().mean().item() - 1
    assert excess == pytest.approx(3 / 8 * ratios.var().item(), abs=0.008)
    assert least < (coded.sum() / exact.sum()).item() - 1 < most


def test_a_slow_second_moment_still_forgets_and_still_learns(where):
    """A step changes it by far less than a code, so rounding to the nearest would hold it still."""
    quiet = torch.full((8, 128), 1e-3)
    quiet[:, 0], quiet[4:] = 1.0, 1.0
    first = torch.full((8, 128), 10.0)
    optimizer, exact, coded = pair_of_runs(where, [first, *[quiet] * 300], betas=(0.9, 0.999))
    for rows in (slice(0, 4), slice(4, 8)):
        found, wanted = (moment(optimizer, param)[rows, 1:].mean().item() for param in (coded, exact))
        assert abs(wanted / 0.1 - 1) > 0.2
        assert found == pytest.approx(wanted, rel=0.03)


def test_rare_rows_of_an_embedding_move_as_in_float32_and_unseen_ones_stay(where):
    gradients = noise(60, 4, 256)
    gradients[:, 0] = 0
    gradients[1:, 1] = 0
    gradients[:-1, 2] = 0
    optimizer, exact, coded = pair_of_runs(where, gradients, betas=(0.9, 0.999))
    assert not coded[0].any()
    assert not moment(optimizer, coded)[0].any()
    assert ((coded - exact)[1:].norm(dim=1) < 0.15 * exact[1:].norm(dim=1)).all()


def test_muons_momentum_gathers_little_noise(where):
    """Muon magnifies it. Logarithmic codes gather a tenth of the momentum's size."""
    params = parameters([(64, 128)] * 2, device=where.device)
    groups = [{"params": [p], "state_dtype": name} for p, name in zip(params, (None, "int8"), strict=True)]
    optimizer = optim.DecoupledMuon(groups, backend=where.backend)
    for grad in noise(40, 64, 128).to(where.device):
        for param in params:
            param.grad = grad
        optimizer.step()
    exact, coded = (moment(optimizer, param, "momentum_buffer") for param in params)
    assert (coded - exact).norm() < 0.035 * exact.norm()


def test_moments_without_gradients_die_away_to_nothing(where):
    (param,) = parameters([(2, 64)], device=where.device)
    optimizer = maker("adamw")([param], betas=(0.1, 0.1), state_dtype="int8", backend=where.backend)
    for step in range(70):
        set_grads([param], step, scale=step == 0)
        optimizer.step()
    assert param.isfinite().all()
    assert not moment(optimizer, param, "exp_avg").any()
    assert moment(optimizer, param).max() < 1e-37


@pytest.mark.parametrize("variant", ["adamw", "amsgrad", "lionw", "momentum"])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # NumPy, under Triton's interpreter
def test_nan_and_infinity_stay_in_their_own_elements(where, variant):
    (param,) = parameters([(2, 128)], device=where.device)
    optimizer = maker(variant)([param], state_dtype="int8", backend=where.backend)
    for step in range(3):
        set_grads([param], step)
        if step == 1:
            param.grad[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        optimizer.step()
    for key in optimizer._formula(optimizer.param_groups[0]).moments:
        assert (~moment(optimizer, param, key).isfinite()).flatten().nonzero().flatten().tolist() == [0, 1, 2]
    assert param.flatten()[3:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64], ids=str)
def test_weights_without_a_kernel_follow_float32_state(dtype):
    start = parameters([(4, 64)], dtype)[0]
    exact, coded = (
        run(maker("adamw")(parameters([(4, 64)], dtype), state_dtype=name), range(5))[0]
        for name in ("float32", "int8")
    )
    assert (coded - exact).abs().sum() < 0.1 * (exact - start).abs().sum()


def test_a_channels_last_weight_trains_as_a_contiguous_one(device):
    (plain,), (turned,) = (parameters([(4, 8, 3, 3)], device=device) for _ in range(2))
    turned.data = turned.data.to(memory_format=torch.channels_last)
    results = [run(maker("momentum")([param], state_dtype="int8"), range(3)) for param in (plain, turned)]
    assert_same(*results)


def test_a_live_group_may_change_its_state_dtype():
    (param,) = parameters([(4, 64)])
    optimizer = maker("adamw")([param], betas=(0.999, 0.999))
    for step, (name, key) in enumerate([(None, "exp_avg"), ("int8", "exp_avg_codes"), (None, "exp_avg")]):
        optimizer.param_groups[0]["state_dtype"] = name
        set_grads([param], 0, scale=step == 0)
        optimizer.step()
        assert {"exp_avg", "exp_avg_codes"} & optimizer.state[param].keys() == {key}
    set_grads([param], 0)
    torch.testing.assert_close(moment(optimizer, param, "exp_avg"), param.grad / 1000, rtol=0.25, atol=0)


def test_metrics_read_the_codes():
    found = []
    for name in ("float32", "int8"):
        (param,) = parameters([(8, 128)])
        optimizer = maker("adamw")([param], state_dtype=name)
        run(optimizer, range(3))
        found.append(optimizer.report_per_parameter_metrics(param, "w", {}))
    assert len(found[1]) == 4
    torch.testing.assert_close(*found, rtol=0.02, atol=0)
