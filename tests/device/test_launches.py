"""Launches and syncs, which are a step's cost on a GPU."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from optfactory import build_optimizer, load_optimizer_state
from tests.device import backend
from tests.device.steps import GPU, OURS, cost, counts_of_steps, linears
from tests.saving import through_file

BF16, INT8, CLIP = torch.bfloat16, {"state_dtype": "int8"}, {"clip_grad_norm": 1}
TORCHS = {"name": "adamw"}

# By the row's name in the manual: the config, the weights' dtype, whether there is Triton, and which step is counted.
ROWS = {
    "torch's AdamW (foreach)": (TORCHS, None, True, 2),
    "torch's AdamW with our clipping": (TORCHS | CLIP, None, True, 2),
    "the same in bfloat16": (TORCHS | CLIP, BF16, True, 2),
    "our AdamW": (OURS, None, True, 2),
    "in bfloat16 with int8 state": (OURS | INT8, BF16, True, 2),
    "with clipping": (OURS | CLIP, None, True, 2),
    "with clipping and `layer_decay`, in 152 groups": (OURS | CLIP | {"layer_decay": 0.99}, None, True, 2),
    "a step that `monitor_every` measures": (OURS | {"monitor_every": 1}, None, True, 2),
    "a step in which the moments are checked": (OURS, None, True, 5),
    "the same with int8 state": (OURS | INT8, BF16, True, 5),
    "without Triton, in float32": (OURS, None, False, 2),
    "without Triton, in bfloat16": (OURS, BF16, False, 2),
    "without Triton, in bfloat16 with int8 state": (OURS | INT8, BF16, False, 2),
    "large weights, torch's AdamW": (TORCHS, None, True, 2),
    "large weights, our AdamW": (OURS, None, True, 2),
    "large weights without Triton, in float32": (OURS, None, False, 2),
    "large weights without Triton, in bfloat16": (OURS, BF16, False, 2),
    "large weights without Triton, in bfloat16 with int8 state": (OURS | INT8, BF16, False, 2),
}


@pytest.mark.parametrize("row", ROWS)
def test_the_counts_in_the_manual(row):
    cfg, dtype, has_triton, step = ROWS[row]
    backend.use_triton(has_triton)
    counts = cost(linears(*(24, 768) if row.startswith("large") else (), dtype=dtype), cfg, step)
    manual = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
    assert re.findall(rf"^\| {re.escape(row)} \| (\d+) \| (\d+) \|$", manual, re.MULTILINE) == [
        (str(counts["launch"]), str(counts["sync"]))
    ]


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("keys", [{}, INT8, {"layer_decay": 0.99} | CLIP], ids=["plain", "int8", "groups"])
def test_without_triton_uneven_tensors_in_many_groups_are_still_joined(dtype, keys):
    backend.use_triton(False)
    model = nn.Sequential(*(nn.Linear(33 + at, 40) for at in range(152))).to(GPU, dtype)
    counts = cost(model, OURS | {"state_dtype": "float32"} | keys if dtype == torch.float16 else OURS | keys)
    assert counts["launch"] <= 10 * cost(model.float(), TORCHS)["launch"]
    assert counts["sync"] == 0


def test_without_triton_a_large_weight_takes_few_slices():
    backend.use_triton(False)
    assert cost(nn.Linear(2048, 2048, bias=False).to(GPU), OURS)["launch"] <= 20


def test_channels_last_weights_with_int8_state_take_the_kernel():
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3) for _ in range(40))).to(
        GPU, memory_format=torch.channels_last
    )
    counts = cost(model, OURS | INT8 | {"backend": "fused"})
    assert (counts["launch triton"], counts["sync"]) == (2, 0)
    assert counts["launch"] <= 25


@pytest.mark.parametrize("keys", [{}, INT8], ids=["plain", "int8"])
@pytest.mark.parametrize(("count", "width"), [(8, 512), (152, 64)])
def test_step_in_backward_runs_the_kernel_once_for_each_matrix_at_most(count, width, keys):
    model = linears(count, width, dtype=BF16)
    optimizer = build_optimizer(model, OURS | keys | {"step_in_backward": True})
    for _ in range(2):
        loss = model(torch.ones(width, device=GPU, dtype=BF16)).sum()
        with backend.counted() as counts:
            loss.backward()
            optimizer.step()
    assert 0 < counts["launch triton"] <= min(count, 16) + bool(keys)  # Vectors get no int8 state.
    assert counts["sync"] == 0


@pytest.mark.parametrize("place", [GPU, "cpu"])
@pytest.mark.parametrize(
    "load", [lambda optimizer, saved: optimizer.load_state_dict(saved), load_optimizer_state]
)
@pytest.mark.parametrize("name", ["adamw", "nadam", "radam", "rmsprop", "adagrad", "asgd", "decoupled_adamw"])
def test_a_resume_adds_no_sync_wherever_the_checkpoint_was_mapped_to(name, load, place):
    """On several GPUs, transformers and Accelerate load with the GPU as `map_location`."""
    model = linears(3)
    saving = build_optimizer(model, {"name": name})
    usual = counts_of_steps(model, saving)[-1]
    optimizer = build_optimizer(model, {"name": name})
    load(optimizer, through_file(saving.state_dict(), map_location=place))
    resumed = counts_of_steps(model, optimizer)[-1]
    assert (resumed["sync"], resumed["launch"]) == (usual["sync"], usual["launch"])


@pytest.mark.parametrize("is_frozen", [True, False])
def test_clipping_waits_only_where_a_weight_on_the_cpu_trains(is_frozen):
    model = nn.Sequential(nn.Embedding(8, 64).requires_grad_(not is_frozen), linears(2))
    assert cost(model, OURS | CLIP)["sync"] == (0 if is_frozen else 1)
