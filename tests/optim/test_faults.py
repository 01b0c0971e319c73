"""What can go wrong around a step: freed memory, a first use that fails, huge tensors, and CUDA graphs."""

import signal

import pytest
import torch
from torch import nn

from optfactory import ConfigError, build_optimizer
from optfactory.optim import _slices
from optfactory.optim._kernels import fused, loading
from tests.optim.cases import assert_same, copies, forget_kernels, maker, parameters, run, set_grads


@pytest.mark.parametrize("which", ["weight", "grad", "moment"])
@pytest.mark.parametrize("left", [0, 4100], ids=["freed", "shrunk"])
def test_a_view_into_freed_memory_is_an_error_not_a_crash(where, which, left):
    (param,) = parameters([(1000,)], device=where.device)
    optimizer = maker("lionw")([param], backend=where.backend)
    run(optimizer, [0])
    tensor = {"weight": param, "grad": param.grad, "moment": optimizer.state[param]["exp_avg"]}[which]
    flat = torch.zeros(2000, device=where.device)
    tensor.data = flat[1000:]
    optimizer.step()
    flat.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="memory freed"):
        optimizer.step()


def test_a_weight_reshaped_in_place_does_not_get_its_old_moments(where):
    (param,) = parameters([(4, 6)], device=where.device)
    optimizer = maker("adamw")([param], backend=where.backend)
    run(optimizer, range(2))
    param.data = param.data.view(6, 4)
    before = copies([param])
    with pytest.raises(RuntimeError, match=r"has shape \(6, 4\), and its state \(4, 6\)"):
        run(optimizer, [2])
    assert_same([param], before)
    optimizer.state.clear()
    assert_same(run(optimizer, [2]), run(maker("adamw")(before, backend=where.backend), [2]))


@pytest.mark.parametrize("which", ["weight", "moment"])
def test_a_sign_that_is_only_a_flag_is_honoured(device, which):
    (plain,), (flagged,) = (parameters([(40,)], device=device) for _ in range(2))
    optimizer = maker("momentum")([{"params": [plain]}, {"params": [flagged]}])
    for step in range(3):
        if step == 2:
            tensor = flagged if which == "weight" else optimizer.state[flagged]["momentum_buffer"]
            tensor.data = torch._neg_view(tensor.data.neg_())
            assert tensor.is_neg()
        for param in (plain, flagged):
            set_grads([param], step)
        optimizer.step()
    torch.testing.assert_close(flagged.resolve_neg(), plain)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("mishap", ["Ctrl-C", "KeyboardInterrupt", "MemoryError", "OutOfMemoryError"])
def test_a_passing_mishap_in_the_first_use_does_not_turn_the_kernel_off(mishap, monkeypatch):
    def build(key):
        monkeypatch.setattr(loading, "Fused", fused.Fused)
        if mishap == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
            return fused.Fused(key)
        raise {"KeyboardInterrupt": KeyboardInterrupt, "MemoryError": MemoryError}.get(
            mishap, torch.OutOfMemoryError
        )

    forget_kernels(monkeypatch)
    monkeypatch.setattr(loading, "Fused", build)
    optimizer = maker("adamw")(parameters(), backend="fused")
    with pytest.raises(RuntimeError if "Memory" in mishap else KeyboardInterrupt):
        run(optimizer, [0])
    assert_same(run(optimizer, [0]), run(maker("adamw")(parameters(), backend="fused"), [0]))


def test_a_kernel_that_keeps_failing_is_tried_ever_more_seldom(monkeypatch):
    tries = []
    forget_kernels(monkeypatch)
    monkeypatch.setattr(loading, "Fused", lambda key: tries.append(key) or 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        run(maker("sgd")(parameters()), range(100))
    assert 2 < len(tries) < 6


@pytest.mark.parametrize("variant", ["adamw", "dampened"])
def test_parameters_with_different_counts_of_steps_share_one_call(variant, monkeypatch):
    params = parameters([(3,)] * 6)
    apart = [maker(variant)([param], backend="fused") for param in copies(params)]
    together = maker(variant)(params, backend="fused")
    calls, update = [], fused.Fused.update
    monkeypatch.setattr(fused.Fused, "update", lambda self, jobs: calls.append(jobs) or update(self, jobs))
    for step in range(6):
        for param, alone in list(zip(params, apart, strict=True))[: step + 1]:
            set_grads([param], step)
            run(alone, [step])
        together.step()
    assert [len(batch.params) for batch, _ in calls[-1]] == [6]
    assert_same(params, [alone.param_groups[0]["params"][0] for alone in apart])


def peak_bytes(step):
    """The most that torch has allocated at any time, beyond what it had before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize(
    ("variant", "dtype", "state_dtype", "shape"),
    [
        ("amsgrad", torch.bfloat16, "int8", (2, -1)),
        ("adalr", torch.float16, None, (-1,)),
        ("amsgrad", torch.complex128, None, (-1, 4)),
    ],
    ids=str,
)
def test_the_references_temporary_memory_is_bounded(variant, dtype, state_dtype, shape):
    peaks = []
    for slices in (2, 4):
        param = nn.Parameter(torch.ones(slices * _slices.ELEMENTS, dtype=dtype).view(shape))
        param.grad = torch.ones_like(param)
        optimizer = maker(variant)([param], state_dtype=state_dtype, backend="reference")
        optimizer.step()
        peaks.append(peak_bytes(optimizer.step))
    assert peaks[1] < 1.01 * peaks[0] < 256e6


@pytest.mark.parametrize("layout", ["plain", "transposed", "gaps"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_slices_change_no_bit(layout, dtype, monkeypatch):
    def result():
        (param,) = parameters([(6, 50, 14)], dtype)
        param.data = {"plain": param, "transposed": param.permute(2, 0, 1), "gaps": param[:, ::2]}[
            layout
        ].data
        return run(maker("momentum")([param], backend="reference"), range(2))

    whole = result()
    for elements in (10, 300, 1500):
        monkeypatch.setattr(_slices, "ELEMENTS", elements)
        assert_same(result(), whole)


@pytest.mark.parametrize(
    "block", [{"name": "decoupled_adamw"}, {"name": "sgd", "stages": [{"steps": 1}, {}]}]
)
def test_a_step_refuses_to_be_captured_in_a_cuda_graph(device, block, monkeypatch):
    model = nn.Linear(4, 4, device=device)
    optimizer, before = build_optimizer(model, block), copies(model.parameters())
    set_grads(model.parameters(), 0)
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    capture = torch.cuda.graph(torch.cuda.CUDAGraph()) if device == "cuda" else torch.enable_grad()
    with capture, pytest.raises(RuntimeError, match="cannot be captured"):
        optimizer.step()
    assert_same(list(model.parameters()), before)


def test_capturable_without_a_gpu_fails_at_build_time(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    model = nn.Linear(4, 4)
    with pytest.raises(ConfigError, match=r"capturable: .* no GPU"):
        build_optimizer(model, {"name": "adamw", "capturable": True, "disable_grad": "bias"})
    assert model.bias.requires_grad
