"""An adapter beside a base that bitsandbytes or torchao has quantised, on the CPU, where both have kernels."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

from optfactory import build_optimizer, step_stats


def four_bit(storage):
    return bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")


def by_torchao(config):
    quantize_(base := nn.Sequential(nn.Linear(64, 64, bias=False)), config)
    return base


BASES = {
    "nf4": lambda: four_bit(torch.uint8),
    "nf4 stored as bfloat16": lambda: four_bit(torch.bfloat16),
    "int8": lambda: bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False).to("cpu"),
    "torchao int8": lambda: by_torchao(Int8WeightOnlyConfig()),
    "torchao float8": lambda: by_torchao(Float8WeightOnlyConfig()),
}


@pytest.mark.parametrize("keys", [{"clip_grad_norm": 1}, {"step_in_backward": True}], ids=str)
@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
@pytest.mark.parametrize("base", BASES)
def test_the_monitor_leaves_the_base_out(base, name, keys):
    torch.manual_seed(0)
    model = nn.Sequential(BASES[base]().requires_grad_(False), adapter := nn.Linear(64, 4, bias=False))
    assert type(next(model.parameters())) is not nn.Parameter
    optimizer = build_optimizer(model, {"name": name, "monitor_every": 1} | keys)
    for _ in range(6):
        before = adapter.weight.detach().clone()
        model(torch.randn(2, 64)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    stats = step_stats(optimizer)
    assert stats["param_norm/default"] == pytest.approx(adapter.weight.norm().item())
    assert stats["update_norm/default"] == pytest.approx((adapter.weight - before).norm().item())


def test_four_bit_codes_in_a_plain_bfloat16_tensor_do_not_spoil_the_norm():
    """That is what FSDP makes of them."""
    torch.manual_seed(0)
    model = nn.ParameterList(
        [torch.ones(4), nn.Parameter(four_bit(torch.bfloat16).weight.data.clone(), False)]
    )
    assert not model[1].float().square().sum().isfinite()
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 0.5, "monitor_every": 1})
    model[0].sum().backward()
    optimizer.step()
    assert step_stats(optimizer)["param_norm/default"] == 1
