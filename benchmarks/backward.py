"""Time and peak memory of backward and step together, with and without `step_in_backward`.

python -m benchmarks.backward
"""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable

import optimi
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.step import print_table
from optfactory import build_optimizer
from optfactory._torch_private import AllocationWatch

Workload = tuple[nn.Module, Callable[[nn.Module], Tensor]]
ORDINARY = "optfactory AdamW"


def language_model(config: transformers.PretrainedConfig, dtype: torch.dtype, tokens: int) -> Workload:
    ids = torch.randint(config.vocab_size, (1, tokens))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model, lambda model: model(ids, labels=ids, use_cache=False).loss


def small_tensors() -> Workload:
    """The shapes of LoRA's matrices, with none of the frozen work that would lie between them."""
    pairs = (nn.Sequential(nn.Linear(1024, 8, False), nn.Linear(8, 1024, False)) for _ in range(224))
    inputs = torch.randn(32, 1024)
    return nn.ModuleList(pairs), lambda model: sum(pair(inputs) for pair in model).square().mean()


_LLAMA = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 2048}
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "GPT-2": lambda: language_model(transformers.GPT2Config(), torch.float32, 32),
    "448 small tensors": small_tensors,
    "Llama, bfloat16": lambda: language_model(transformers.LlamaConfig(**_LLAMA), torch.bfloat16, 4),
}


def ours(**keys: object) -> Callable[[nn.Module], Optimizer]:
    return lambda model: build_optimizer(model, {"name": "adamw", "lr": 1e-5, "backend": "fused", **keys})


def gradient_release(model: nn.Module) -> Optimizer:
    optimizer = optimi.AdamW(model.parameters(), lr=1e-5, gradient_release=True, triton=False)
    optimi.prepare_for_gradient_release(model, optimizer)
    return optimizer


CONTENDERS: dict[str, Callable[[nn.Module], Optimizer]] = {
    "torch AdamW(fused=True)": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True),
    "optimi AdamW, gradient release": gradient_release,
    ORDINARY: ours(),
    "the same in backward": ours(step_in_backward=True),
    "optfactory AdamW, int8 state": ours(state_dtype="int8"),
    "int8 state in backward": ours(state_dtype="int8", step_in_backward=True),
}


def one_step(model: nn.Module, loss_of: Callable[[nn.Module], Tensor], optimizer: Optimizer) -> float:
    """The seconds after the forward pass."""
    loss = loss_of(model)
    start = time.perf_counter()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


def measure(workload: Workload, seconds: float) -> dict[str, str]:
    original, loss_of = workload
    runs, peaks = {}, {}
    for name, make in CONTENDERS.items():
        one_step(
            model := copy.deepcopy(original), loss_of, make(model)
        )  # Kernels are compiled and checked here.
        with AllocationWatch() as watch:
            runs[name] = (model := copy.deepcopy(original)), loss_of, make(model)
            for _ in range(2):
                one_step(*runs[name])
        peaks[name] = watch.peak / sum(param.numel() for param in original.parameters())
        for _ in range(4):  # The first steps have checks that later ones lack.
            one_step(*runs[name])
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order, deadline = random.Random(0), time.perf_counter() + seconds
    while len(samples[ORDINARY]) < 5 or time.perf_counter() < deadline:
        for name in order.sample(list(runs), len(runs)):
            samples[name].append(one_step(*runs[name]))
    times = {name: statistics.median(own) for name, own in samples.items()}
    return {name: f"{times[name] / times[ORDINARY]:.2f}x, {peaks[name]:.2f} B" for name in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of timing, for each workload")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    args = parser.parse_args()
    torch.manual_seed(0)
    columns = {name: measure(WORKLOADS[name](), args.seconds) for name in args.workload or WORKLOADS}
    print_table(f"time over that of {ORDINARY}, peak bytes a parameter", columns)


if __name__ == "__main__":
    main()
