"""The kernels write through raw addresses. Whatever the tensors are like, they must do as the reference does."""

import pytest
import torch
from torch import nn, where

from optfactory.optim import DecoupledAdamW, DecoupledLionW, DecoupledSGDW
from optfactory.optim._arithmetic import Formula
from optfactory.optim._kernels import fused, loading
from optfactory.optim._kernels.table import CHUNK, SIZE
from tests.optim.cases import (
    assert_same,
    every_variant,
    forget_kernels,
    maker,
    parameters,
    params_of,
    run,
    set_grads,
)


def assert_like_reference(scenario, variant="adamw", backend="fused"):
    """`scenario(make)` builds an optimizer with `make(params)`, steps it and returns it."""
    results = []
    for chosen in (backend, "reference"):
        optimizer = scenario(lambda params, chosen=chosen: maker(variant)(params, backend=chosen))
        states = optimizer.state_dict()["state"]
        results.append((params_of(optimizer), {key: as_tensors(state) for key, state in states.items()}))
    torch.testing.assert_close(*results, equal_nan=True)


def as_tensors(state):
    """Norms are kept as Python floats, but they are float32 sums, in an order that depends on the processor."""
    return {key: torch.as_tensor(value) for key, value in state.items()}


def stepped(optimizer, steps=range(2)):
    run(optimizer, steps)
    return optimizer


@pytest.mark.parametrize("variant", ["adamw", "adalr"])
def test_sizes_around_a_chunk_and_empty_shards(device, variant):
    shapes = [(0,), (CHUNK - 1,), (0, 3), (CHUNK,), (1,), (2 * CHUNK + 1,), (0,)]
    assert_like_reference(lambda make: stepped(make(parameters(shapes, device=device)), [0]), variant)


@pytest.mark.parametrize("variant", ["adamw", "clip"])
def test_nothing_but_empty_shards(device, variant):
    assert_like_reference(lambda make: stepped(make(parameters([(0,), (0, 2)], device=device))), variant)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_split_into_whole_vectors_and_a_rest(device, dtype):
    shapes = [(size,) for size in (1, 15, 16, 17, 31, 32, 33)]
    assert_like_reference(lambda make: stepped(make(parameters(shapes, dtype, device))), "clip")


def every_operator(values, coefficients):
    grad, weight = values
    keep, lr, _ = coefficients
    step = where((grad >= 0.5) | (grad <= -1), 1 / grad, 0.1 * (2 - grad)) + where(grad < 0, 0.5, grad)
    return (where((weight > 0) & (weight != grad), 1 + weight * keep, -weight) - lr * step / 3,)


class NewFormula(DecoupledSGDW):
    def _formula(self, group):
        return Formula(every_operator, (), coefficients=3)


def test_a_new_formula_needs_nothing_but_its_arithmetic(device):
    results = [
        run(NewFormula(parameters(device=device), lr=0.1, weight_decay=0.01, backend=backend), range(2))
        for backend in ("fused", "reference")
    ]
    torch.testing.assert_close(*results)


def branching(values, coefficients):
    grad, weight = values
    return (weight - grad if coefficients[1] > 0 else weight,)


def test_a_formula_that_branches_is_refused_not_miscompiled(monkeypatch, cpu_compiler):
    cpu_compiler("optfactory.optim._kernels.cpu")  # Triton can branch on a coefficient.
    monkeypatch.setattr(NewFormula, "_formula", lambda *_: Formula(branching, (), coefficients=3))
    with pytest.raises(RuntimeError, match="cannot branch"):
        run(NewFormula(parameters(), lr=0, backend="fused"), [0])


def test_groups_dtypes_and_step_counts_may_all_differ(device):
    def scenario(make):
        a, b, c = parameters(device=device)
        d, e, f = parameters(dtype=torch.bfloat16, device=device)
        optimizer = make([{"params": [a, d, b]}, {"params": [e, c, f], "lr": 0.1, "betas": (0.5, 0.6)}])
        for step in range(4):
            set_grads([a, b, c, d, e, f], step)
            (a, e, c, b)[step].grad = None
            optimizer.step()
        return optimizer

    assert_like_reference(scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unaligned_views_leave_their_neighbours_alone(device, dtype):
    flat = torch.ones(6000, dtype=dtype, device=device)
    run(maker("lionw")([nn.Parameter(flat[3:5004])], lr=0.5, backend="fused"), [0])
    assert (flat != 1).nonzero().flatten().tolist() == list(range(3, 5004))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_last_and_transposed_weights_are_fused(device, dtype):
    def scenario(make):
        conv, matrix, bias = parameters([(4, 3, 5, 5), (6, 7), (4,)], dtype, device)
        conv.data, matrix.data = conv.data.to(memory_format=torch.channels_last), matrix.data.t()
        return stepped(make([conv, matrix, bias]))

    assert_like_reference(scenario, "momentum")


def replace_data(optimizer, param):
    param.data = param.data * 2


def cast(optimizer, param):
    param.data = param.data.to(torch.bfloat16)


def transpose_in_place(optimizer, param):
    param.data = param.data.t()


def reload(optimizer, param):
    saved = optimizer.state_dict()
    saved["state"] = {key: {k: v * 2 for k, v in state.items()} for key, state in saved["state"].items()}
    optimizer.load_state_dict(saved)


def offload_state(optimizer, param):
    moment = optimizer.state[param]["exp_avg"]
    moment.data = moment.data * 2


def replace_containers(optimizer, param):
    optimizer.param_groups = [{**optimizer.param_groups[0], "params": [param], "lr": 0.5}]
    optimizer.state = {param: dict(optimizer.state[param])}


@pytest.mark.parametrize(
    "change", [replace_data, cast, transpose_in_place, reload, offload_state, replace_containers]
)
def test_nothing_goes_stale_between_steps(device, change):
    def scenario(make):
        params = parameters([(6, 6), (5,)], device=device)
        optimizer = stepped(make(params))
        change(optimizer, params[0])
        return stepped(optimizer, [2, 3])

    assert_like_reference(scenario, backend="auto")


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # NumPy, under Triton's interpreter
def test_nan_and_infinite_gradients(device, variant, dtype):
    def scenario(make):
        (param,) = parameters([(40,)], dtype, device)
        optimizer = stepped(make([param]), [0])
        param.grad[:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0])
        optimizer.step()
        return stepped(optimizer, [1])

    assert_like_reference(scenario, variant)


def test_a_nan_with_every_bit_set_stays_a_nan(where):
    (param,) = parameters([(64,)], device=where.device)
    param.grad = torch.full_like(param, 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    optimizer = maker("momentum")([param], state_dtype="bfloat16", backend=where.backend)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].isnan().all()


def test_weights_that_share_memory_take_turns(device):
    def scenario(make):
        first, between, second = parameters([(CHUNK,), (3,), (CHUNK,)], device=device)
        second.data = first.data
        return stepped(make([first, second, between]), [0])

    assert_like_reference(scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_weights_that_overlap_get_a_call_of_their_own(device, dtype, monkeypatch):
    def scenario(make):
        (flat,) = parameters([(100,)], dtype, device)
        spans = [(0, 10), (10, 20), (59, 70), (20, 60), (25, 30), (70, 70), (70, 100)]
        return stepped(make([nn.Parameter(flat.data[start:stop]) for start, stop in spans]))

    assert_like_reference(scenario, "momentum")
    optimizer, sizes = scenario(maker("momentum")), []
    (batch,) = optimizer._gather(optimizer.param_groups[0])
    monkeypatch.setattr(loading.load(batch.key), "_update", lambda t: sizes.append(t.fields[SIZE].tolist()))
    optimizer.step()
    assert sizes == [[10, 10, 0, 30], [11], [40], [5]]


def test_a_lazy_copy_of_a_weight_keeps_its_values(device):
    (param,) = parameters([(40,)], device=device)
    optimizer = stepped(DecoupledLionW([param], backend="fused"))
    lazy, before = torch._lazy_clone(param.detach()), param.detach().clone()
    optimizer.step()
    assert torch.equal(lazy, before)
    assert not torch.equal(param, before)


def test_a_gradient_whose_sign_is_only_a_flag():
    param = nn.Parameter(torch.zeros(1))
    optimizer = DecoupledSGDW([param], lr=1)
    for _ in range(2):
        param.grad = torch.tensor([1j]).conj().imag
        optimizer.step()
    assert param.grad.is_neg()
    assert param.item() == 2


def test_a_tensor_rate_is_read_in_every_step(where):
    results = []
    for lr in (0.01, torch.tensor(0.01, dtype=torch.float64)):
        optimizer = maker("adamw")(parameters(device=where.device), lr=lr, backend=where.backend)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            run(optimizer, [step])
            schedule.step()
        results.append(params_of(optimizer))
    assert_same(*results)


def test_autograd_notices_a_step_between_forward_and_backward(where):
    (param,) = parameters([(3,)], device=where.device)
    loss = param.square().sum()
    run(DecoupledLionW([param], backend=where.backend), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_freed_memory_is_an_error_not_a_crash_and_nothing_moves(device):
    params = [*parameters([(4,)], torch.bfloat16, device), *parameters([(1000,)], device=device)]
    set_grads(params, 0)
    params[1].grad.untyped_storage().resize_(0)  # With an offset it would keep an address, and pass unseen.
    optimizer = DecoupledAdamW(params, lr=0.5, backend="fused")
    with pytest.raises(RuntimeError, match="memory freed"):
        optimizer.step()
    assert_same(params[:1], parameters([(4,)], torch.bfloat16, device))
    assert optimizer.state[params[0]]["step"] == 0


class Tagged(nn.Parameter):
    """A subclass that only adds a name, as FSDP's flat parameter does."""


class Watched(torch.Tensor):
    """A subclass that sees every operation, by torch's default."""


def test_a_subclass_that_changes_no_operation_is_fused(device):
    assert_like_reference(lambda make: stepped(make([Tagged(torch.ones(5, device=device))])))


def irregular(kind):
    weight = {
        "float64": lambda: torch.ones(4, 4, dtype=torch.float64),
        "meta": lambda: torch.ones(4, 4, device="meta"),
        "gaps": lambda: torch.ones(4, 8)[:, ::2],
        "order": lambda: torch.ones(4, 4),
        "Watched": lambda: torch.ones(4, 4).as_subclass(Watched),
    }[kind]().requires_grad_()
    grad = torch.arange(-8.0, 8).view(4, 4).to(weight.device, weight.dtype)
    weight.grad = grad.t() if kind == "order" else grad
    return weight


@pytest.mark.parametrize("kind", ["float64", "meta", "gaps", "order", "Watched"])
def test_fused_says_why_it_cannot_and_moves_nothing(kind):
    (regular,) = parameters([(4,)])
    set_grads([regular], 0)
    optimizer = DecoupledAdamW([regular, irregular(kind)], backend="fused")
    with pytest.raises(RuntimeError, match=kind):
        optimizer.step()
    assert_same([regular], parameters([(4,)]))
    assert optimizer.state[regular]["step"] == 0


@pytest.mark.parametrize("kind", ["gaps", "order", "Watched"])
def test_auto_leaves_irregular_tensors_to_the_reference(kind):
    weight = irregular(kind)
    DecoupledLionW([weight], lr=0.5, state_dtype="bfloat16").step()
    assert weight.tolist() == (1 - weight.grad.sign() / 2).tolist()


@pytest.mark.parametrize(
    "change", [lambda t: t.t(), lambda t: t.view(torch.bfloat16)[:, :6], lambda t: t[:1].expand(6, 6)]
)
@pytest.mark.parametrize("which", ["grad", "weight", "moment"])
def test_another_layout_at_the_same_address_is_noticed(which, change):
    (param,) = parameters([(6, 6)])
    optimizer = stepped(DecoupledLionW([param], backend="fused"))
    tensor = {"grad": param.grad, "weight": param, "moment": optimizer.state[param]["exp_avg"]}[which]
    tensor.data = change(tensor.data)
    with pytest.raises(RuntimeError, match="gaps in memory, or differ in their order"):
        optimizer.step()


def test_state_of_another_size_is_never_written_past():
    (param,) = parameters([(1000,)])
    optimizer = stepped(DecoupledLionW([param], backend="fused"))
    optimizer.state[param]["exp_avg"] = torch.zeros(10)
    with pytest.raises(RuntimeError, match=r"has shape \(1000,\), and its state \(10,\)"):
        optimizer.step()


@pytest.fixture
def cpu_compiler(monkeypatch):
    """Lets a test name the module that compiles for the CPU."""
    forget_kernels(monkeypatch)
    return lambda module: monkeypatch.setitem(fused.COMPILERS, "cpu", module)


def build(kind, measures):
    """Makes this module a compiler whose kernels do nothing."""
    return lambda table: torch.zeros(table.chunks).numpy()


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("a_missing_compiler", "No module named"),
        ("tests.optim.kernels.test_fused", "other results than the reference"),
    ],
)
def test_a_broken_kernel_falls_back_with_one_warning(cpu_compiler, module, reason):
    cpu_compiler(module)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert_like_reference(lambda make: stepped(make(parameters())), backend="auto")
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=reason):
        run(DecoupledAdamW(parameters(), backend="fused"), [0])


def test_a_gradient_of_zeros_without_memory():
    (param,) = parameters([(4,)])
    before = param.detach().clone()
    torch.sgn(param).sum().backward()
    DecoupledLionW([param], weight_decay=0.5).step()
    assert torch.equal(param, before * 0.5)
