"""Time one optimizer step against the peers.

    python -m benchmarks.step [--chart docs/images/step.png]

It runs on a CUDA device if there is one. The peers are `pip install lion-pytorch torch-optimi`, and
llm-foundry's Lion joins them where it is installed. The first run spends minutes in torch.compile.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable

import lion_pytorch
import optimi
import torch
from torch import Tensor, nn

from optfactory import build_optimizer, optim
from tests.oracle import oracle_optimizer

Step = Callable[[], object]
Times = dict[str, float]

_GPT2_BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
WORKLOADS = {
    "GPT-2": [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12, (768,), (768,)],
    "LoRA-like": [(8, 1024), (1024, 8)] * 224,
}
OPTIONS = {"lr": 1e-4, "weight_decay": 1e-5}

LION, ADAM, ADAM_BF16 = "optfactory LionW", "optfactory AdamW", "optfactory AdamW, bfloat16 state"
COMPILED_EACH, COMPILED_ALL = "compiled LionW, a call a tensor", "compiled LionW, one graph"
TORCH_ADAM, ADD = "torch AdamW(fused=True)", "Tensor.add_"
RECIPE, TORCH_RECIPE = "optfactory AdamW, clip and schedule", "clip_grad_norm_, fused AdamW, LambdaLR"
EAGER = "eager Lion: "


def contenders(params: list[nn.Parameter]) -> dict[str, Step]:
    """They all step the same weights with the same gradients, and each has its own state."""
    total, addend = torch.randn(2, sum(param.numel() for param in params), device=params[0].device)
    steps = {
        LION: optim.DecoupledLionW(params, **OPTIONS, backend="fused").step,
        "optfactory AdaLRLion": optim.DecoupledAdaLRLion(params, **OPTIONS, backend="fused").step,
        COMPILED_EACH: compiled_lion(params, one_graph=False),
        COMPILED_ALL: compiled_lion(params, one_graph=True),
        EAGER + "lion-pytorch": lion_pytorch.Lion(params, **OPTIONS).step,
        EAGER + "optimi": optimi.Lion(params, **OPTIONS, foreach=False, triton=False).step,
        EAGER + "optimi, foreach": optimi.Lion(params, **OPTIONS, foreach=True).step,
        ADAM: optim.DecoupledAdamW(params, **OPTIONS, backend="fused").step,
        ADAM_BF16: optim.DecoupledAdamW(params, **OPTIONS, state_dtype="bfloat16", backend="fused").step,
        TORCH_ADAM: torch.optim.AdamW(params, **OPTIONS, fused=True).step,
        RECIPE: our_recipe(params),
        TORCH_RECIPE: torchs_recipe(params),
        ADD: lambda: total.add_(addend),
    }
    if any(importlib.metadata.distributions(name="llm-foundry")):
        steps[EAGER + "llm-foundry"] = oracle_optimizer("decoupled_lionw")(params, **OPTIONS).step
    return steps


def our_recipe(params: list[nn.Parameter]) -> Step:
    keys = {"schedule": "cosine", "total_steps": 10**6, "clip_grad_norm": 1.0, "backend": "fused"}
    return build_optimizer(nn.ParameterList(params), {"name": "decoupled_adamw", **OPTIONS, **keys}).step


def torchs_recipe(params: list[nn.Parameter]) -> Step:
    optimizer = torch.optim.AdamW(params, **OPTIONS, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10**6)

    def step() -> None:
        # It multiplies the gradients whatever their norm, so this limit times the same work and spoils no one's.
        nn.utils.clip_grad_norm_(params, 1e9, foreach=True)
        optimizer.step()
        scheduler.step()

    return step


def compiled_lion(params: list[nn.Parameter], one_graph: bool) -> Step:
    """The formula under torch.compile at its best: with constant options, and no optimizer around it."""
    rows = [(param.detach(), param.grad, torch.zeros_like(param)) for param in params]

    def rule(weight: Tensor, grad: Tensor, moment: Tensor) -> None:
        weight.mul_(1 - OPTIONS["weight_decay"]).sub_(moment.lerp(grad, 0.1).sign() * OPTIONS["lr"])
        moment.lerp_(grad, 0.01)

    update = rule if one_graph else torch.compile(rule, fullgraph=True, dynamic=True)

    def step() -> None:
        for row in rows:
            update(*row)

    torch.compiler.reset()  # Shapes seen in another workload would make this one's dynamic.
    return torch.compile(step, fullgraph=True) if one_graph else step


def median_times(steps: dict[str, Step], seconds: float, device: torch.device) -> Times:
    """Take one step of each, in a new order every round, so that a slow spell falls on all alike."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    for step in [*steps.values()] * 2:
        step()
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, deadline = random.Random(0), time.perf_counter() + seconds
    while len(samples[LION]) < 3 or time.perf_counter() < deadline:
        for name in order.sample(list(steps), len(steps)):
            wait()
            start = time.perf_counter()
            steps[name]()
            wait()
            samples[name].append(time.perf_counter() - start)
    print(f"{len(samples[LION])} rounds")
    return {name: statistics.median(times) for name, times in samples.items()}


def extra_bytes(step: Step) -> int:
    """A bound on the memory that a step needs: all that torch allocates, plus Python's and NumPy's peak."""
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        step()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak + sum(max(e.self_cpu_memory_usage, e.self_device_memory_usage, 0) for e in profile.events())


def measure(shapes: list[tuple[int, ...]], seconds: float, device: torch.device) -> tuple[Times, float]:
    """The median times, and the most extra memory that LionW or AdamW takes, as a share of the weights."""
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    print(f"{len(params)} tensors, {sum(param.numel() for param in params):,} elements", end=", ", flush=True)
    steps = contenders(params)
    times = median_times(steps, seconds, device)
    return times, max(extra_bytes(steps[LION]), extra_bytes(steps[ADAM])) / sum(p.nbytes for p in params)


def ratios(times: Times, memory: float) -> dict[str, str]:
    eager = min(seconds for name, seconds in times.items() if name.startswith(EAGER))
    return {
        "LionW against the fastest eager Lion": f"{eager / times[LION]:.2f}x",
        "LionW against torch.compile, a call a tensor": f"{times[COMPILED_EACH] / times[LION]:.2f}x",
        "LionW against torch.compile, one graph": f"{times[COMPILED_ALL] / times[LION]:.2f}x",
        "AdamW against torch's fused AdamW": f"{times[TORCH_ADAM] / times[ADAM]:.2f}x",
        "The same with bfloat16 state": f"{times[TORCH_ADAM] / times[ADAM_BF16]:.2f}x",
        "Clip, schedule and AdamW against torch's three": f"{times[TORCH_RECIPE] / times[RECIPE]:.2f}x",
        # An element costs LionW three reads and two writes, and add_ two reads and one write.
        "LionW's bytes a second, against add_": f"{5 / times[LION] / (3 / times[ADD]):.0%}",
        "Memory beyond the state": f"{memory:.3%}",
    }


def print_table(heading: str, columns: dict[str, dict[str, str]]) -> None:
    head = " | ".join([heading, *columns])
    print(f"\n| {head} |\n" + "| --- " * (head.count("|") + 1) + "|")
    for row in next(iter(columns.values())):
        print("| " + " | ".join([row, *(column[row] for column in columns.values())]) + " |")


def draw(times: dict[str, Times], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    (panels,) = figure.subplots(1, len(times), sharey=True, squeeze=False)
    for panel, (workload, of_steps) in zip(panels, times.items(), strict=True):
        colours = ["#1f6fb2" if name.startswith("optfactory") else "#b4b8bd" for name in of_steps]
        bars = panel.barh(list(of_steps), [seconds * 1e3 for seconds in of_steps.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=workload, xlabel="milliseconds a step (shorter is better)", xmargin=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=30, help="how long to time each workload")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--chart", metavar="PNG", help="draw the times (needs matplotlib)")
    args = parser.parse_args()

    device = torch.device(args.device)
    where = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    title = f"float32 weights, torch {torch.__version__}, {where}"
    print(title)
    results = {name: measure(WORKLOADS[name], args.seconds, device) for name in args.workload or WORKLOADS}
    times = {name: result[0] for name, result in results.items()}
    print_table(
        "Median ms", {name: {k: f"{s * 1e3:.1f}" for k, s in of.items()} for name, of in times.items()}
    )
    print_table("Ratio", {name: ratios(*result) for name, result in results.items()})
    if args.chart:
        draw(times, title, args.chart)


if __name__ == "__main__":
    main()
