"""The memory that a step takes on the device, against its bound and against the plan's table."""

import gc

import pytest
import torch
import transformers
from torch import nn

from optfactory import build_optimizer, plan_optimizer
from tests.device import backend
from tests.device.steps import GPU, OURS, cost

INT8, IN_BACKWARD, MONITOR = {"state_dtype": "int8"}, {"step_in_backward": True}, {"monitor_every": 1}


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [(torch.float32, {}), (torch.float32, INT8), (torch.bfloat16, INT8), (torch.float64, {})],
    ids=str,
)
@pytest.mark.parametrize("shapes", [[(4096, 1030)], [(500, 255)] * 40], ids=["large", "joined"])
def test_without_triton_temporaries_stay_under_256_mb(shapes, dtype, keys):
    backend.use_triton(False)
    model = nn.ParameterList(torch.ones(shape, dtype=dtype, device=GPU) for shape in shapes)
    cfg = OURS | keys | {"amsgrad": True, "clip_grad_norm": 1}
    assert 16e6 < cost(model, cfg)["bytes"] < 256e6


def llama(layers=8, is_tied=False, vocab_size=1024):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "vocab_size": vocab_size}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, tie_word_embeddings=is_tied, attn_implementation="eager"
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def peak_of_a_run(model, cfg):
    """While the optimizer works in the second step. With two tokens, activations hardly count."""
    tokens = torch.ones(1, 2, dtype=torch.long, device=GPU)
    gc.collect()
    with backend.counted() as held:
        optimizer = build_optimizer(model.to(GPU), cfg)
        model(tokens).logits.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if "step_in_backward" not in cfg:
            model(tokens).logits.sum().backward()
    with backend.counted() as counts:
        if "step_in_backward" in cfg:
            model(tokens).logits.sum().backward()
        optimizer.step()
    return held["bytes kept"] + counts["bytes"]


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "cfg",
    [
        OURS | INT8 | {"clip_grad_norm": 1},
        OURS | INT8 | MONITOR,
        OURS | INT8 | IN_BACKWARD,
        OURS | INT8 | IN_BACKWARD | MONITOR,
        OURS | {"param_groups": [{"role": "matrix", "optimizer": "decoupled_muon"}]},
        {"name": "adamw", "lr": 0.05},
        {"name": "adamw", "lr": 0.05, "foreach": False},
        {"name": "adamw", "lr": 0.05} | IN_BACKWARD,
        {"name": "adamw", "lr": 0.05, "train_only": {"role": "embedding", "rows": "0-7"}},
    ],
    ids=lambda cfg: " ".join(map(str, cfg.values())),
)
def test_the_memory_table_is_within_5_percent_of_the_peak(cfg, is_tied):
    model = llama(8, is_tied, vocab_size=4096 if is_tied else 1024)
    (row,) = plan_optimizer(model, cfg).to_dict()["memory"]
    planned = sum(row[key] for key in ("weights", "gradients", "state", "temporaries"))
    assert planned == pytest.approx(peak_of_a_run(model, cfg), rel=0.05)


def test_bfloat16_with_int8_state_in_backward_takes_about_four_bytes_a_parameter():
    model = llama(layers=32)
    assert 4 < peak_of_a_run(model, OURS | INT8 | IN_BACKWARD) / model.num_parameters() <= 4.3
