"""Rule x back end x dtype, against the published formulas in float64."""

import pytest
import torch

from optfactory.optim import DecoupledAdamW, DecoupledSGDW
from tests.optim.cases import VARIANTS, every_variant, maker, parameters, run, set_grads
from tests.optim.conftest import Where

F32, BF16 = torch.float32, torch.bfloat16


def formula(name, group, step, weight, grad, state):
    """The new weight and moments. This shares nothing with the package."""
    lr, new = group["lr"], {}
    if name == "decoupled_adamw":
        beta1, beta2 = group["betas"]
        new["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * grad
        second = new["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad**2
        if group["amsgrad"]:
            second = new["max_exp_avg_sq"] = torch.maximum(second, state["max_exp_avg_sq"])
        direction = new["exp_avg"] / (1 - beta1**step) / ((second / (1 - beta2**step)) ** 0.5 + group["eps"])
    elif name == "decoupled_sgdw":
        direction = grad
        if momentum := group["momentum"]:
            later = momentum * state["momentum_buffer"] + (1 - group["dampening"]) * grad
            velocity = new["momentum_buffer"] = grad if step == 1 else later
            direction = grad + momentum * velocity if group["nesterov"] else velocity
    else:
        beta1, beta2 = group["betas"]
        direction = (beta1 * state["exp_avg"] + (1 - beta1) * grad).sign()
        new["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * grad
    decay = group["weight_decay"] * (lr if name == "lion" else lr / group["initial_lr"])
    return {"weight": weight * (1 - decay) - lr * direction, **new}


def assert_rounded_from(found, exact, rounding):
    """`found` is a neighbour of `exact` in its dtype: the nearer one, unless the rounding is stochastic."""
    info = torch.finfo(found.dtype)
    gap = 2 ** exact.abs().clamp(min=info.tiny).log2().floor() * info.eps
    allowed = gap if rounding == "stochastic" and found.dtype == BF16 else gap / 2
    arithmetic = (1e-14 if found.dtype == torch.float64 else 1e-6) * (1 + exact.abs())
    assert ((found.double() - exact).abs() <= allowed + arithmetic).all()


def check_steps(variant, where, dtype, state_dtype=None, rounding="stochastic"):
    params = parameters([(3, 700), (33,), ()], dtype, where.device)
    optimizer = maker(variant)(params, state_dtype=state_dtype, rounding=rounding, backend=where.backend)
    group = optimizer.param_groups[0]
    if "betas" in group:  # Round betas make Lion's blend of two bfloat16 values exactly 0 now and then.
        group["betas"] = tuple(beta - 0.01234567 for beta in group["betas"])
    for step in range(1, 4):
        group["lr"] *= 0.8
        set_grads(params, step)
        wanted = []
        for param in params:
            state = optimizer.state.get(param) or optimizer._new_state(param, group)
            moments = {key: value.double() for key, value in state.items() if torch.is_tensor(value)}
            wanted.append(
                formula(VARIANTS[variant][0], group, step, param.double(), param.grad.double(), moments)
            )
        optimizer.step()
        for param, exact in zip(params, wanted, strict=True):
            assert_rounded_from(param, exact.pop("weight"), rounding)
            for key, moment in exact.items():
                assert optimizer.state[param][key].dtype == getattr(torch, state_dtype or "", dtype)
                assert_rounded_from(optimizer.state[param][key], moment, rounding)


@every_variant
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_step_is_the_formula(variant, where, dtype):
    check_steps(variant, where, dtype)


@pytest.mark.parametrize("variant", ["lionw", "amsgrad", "momentum"])
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounding"),
    [(F32, "bfloat16", "stochastic"), (BF16, "float32", "stochastic"), (BF16, None, "nearest")],
    ids=str,
)
def test_a_step_is_the_formula_in_mixed_precision(variant, where, dtype, state_dtype, rounding):
    check_steps(variant, where, dtype, state_dtype, rounding)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_auto_takes_dtypes_that_have_no_kernel(variant, dtype):
    check_steps(variant, Where("auto", "cpu"), dtype)


@pytest.mark.parametrize("dtype", [F32, torch.complex64], ids=str)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_is_torchs_with_the_decay_rescaled(dtype, amsgrad):
    options = {"lr": 0.01, "betas": (0.9, 0.95), "amsgrad": amsgrad}
    ours = DecoupledAdamW(parameters(dtype=dtype), weight_decay=1e-3, **options)
    theirs = torch.optim.AdamW(parameters(dtype=dtype), weight_decay=0.1, **options)
    torch.testing.assert_close(run(ours, range(20)), run(theirs, range(20)))


def test_sgdw_takes_sparse_gradients_as_torch_does():
    weights = []
    for cls in (DecoupledSGDW, torch.optim.SGD):
        torch.manual_seed(0)
        table = torch.nn.Embedding(6, 3, sparse=True)
        optimizer = cls(table.parameters(), lr=0.1, momentum=0.9)
        for rows in ([0, 2, 2], [1], [2, 5]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        weights.append(table.weight)
    torch.testing.assert_close(*weights)
