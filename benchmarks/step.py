"""Time one optimizer step against the peers.

    python -m benchmarks.step [--chart docs/images/step.png]

It runs on a CUDA device if there is one, beside those peers that are installed. `make benchmark` installs them.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
import tracemalloc

import torch
from torch import nn

from benchmarks import contenders as c
from benchmarks.contenders import Step

Times = dict[str, float]

_GPT2_BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
WORKLOADS = {
    "GPT-2": [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12, (768,), (768,)],
    "LoRA-like": [(8, 1024), (1024, 8)] * 224,
}


def median_times(steps: dict[str, Step], seconds: float, device: torch.device) -> Times:
    """Take one step of each, in a new order every round, so that a slow spell falls on all alike."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    for step in [*steps.values()] * 2:
        step()
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, deadline = random.Random(0), time.perf_counter() + seconds
    while len(samples[c.LION]) < 3 or time.perf_counter() < deadline:
        for name in order.sample(list(steps), len(steps)):
            wait()
            start = time.perf_counter()
            steps[name]()
            wait()
            samples[name].append(time.perf_counter() - start)
    print(f"{len(samples[c.LION])} rounds")
    return {name: statistics.median(times) for name, times in samples.items()}


def extra_bytes(step: Step) -> int:
    """A bound on the memory that a step needs: all that torch allocates, plus Python's and NumPy's peak."""
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        step()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak + sum(max(e.self_cpu_memory_usage, e.self_device_memory_usage, 0) for e in profile.events())


def measure(
    shapes: list[tuple[int, ...]], peers: list[str], seconds: float, device: torch.device
) -> tuple[Times, float]:
    """The median times, and the most extra memory that one of our steps takes, as a share of the weights."""
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    steps = c.contenders(params, peers)
    print(f"{len(params)} tensors, {sum(param.numel() for param in params):,} elements", end=", ", flush=True)
    times = median_times(steps, seconds, device)
    return times, max(extra_bytes(steps[name]) for name in c.OURS) / sum(p.nbytes for p in params)


def ratios(times: Times, memory: float) -> dict[str, str]:
    found = {}
    for ours in c.OURS:
        rivals = [name for name, peer in c.PEERS.items() if peer.rival == ours and name in times]
        if fastest := min(rivals, key=times.__getitem__, default=None):
            found[f"{ours}, against its fastest peer"] = f"{times[fastest] / times[ours]:.2f}x, {fastest}"
    for ours in (c.ADAM, c.ADAM_BF16, c.ADAM_INT8):
        found[f"{ours}, against torch's fused one"] = f"{times[c.TORCH_ADAM] / times[ours]:.2f}x"
    return found | {
        f"{c.RECIPE}, against torch's three": f"{times[c.TORCH_RECIPE] / times[c.RECIPE]:.2f}x",
        # An element costs AdamW four reads and three writes, add_ two reads and a write, and copy_ one of each.
        "AdamW's bytes a second, against add_": f"{7 / times[c.ADAM] / (3 / times[c.ADD]):.0%}",
        "AdamW's bytes a second, against copy_": f"{7 / times[c.ADAM] / (2 / times[c.COPY]):.0%}",
        "Memory beyond the state": f"{memory:.3%}",
    }


def print_table(heading: str, columns: dict[str, dict[str, str]]) -> None:
    head = " | ".join([heading, *columns])
    print(f"\n| {head} |\n" + "| --- " * (head.count("|") + 1) + "|")
    for row in next(iter(columns.values())):
        print("| " + " | ".join([row, *(column[row] for column in columns.values())]) + " |")


def draw(times: dict[str, Times], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    (panels,) = figure.subplots(1, len(times), sharey=True, squeeze=False)
    for panel, (workload, of_steps) in zip(panels, times.items(), strict=True):
        colours = ["#1f6fb2" if name.startswith("optfactory") else "#b4b8bd" for name in of_steps]
        bars = panel.barh(list(of_steps), [seconds * 1e3 for seconds in of_steps.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(
            title=workload, xlabel="milliseconds a step (shorter is better)", xscale="log", xmargin=0.15
        )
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
    peers = c.installed_peers(device)
    results = {
        name: measure(WORKLOADS[name], peers, args.seconds, device) for name in args.workload or WORKLOADS
    }
    times = {name: result[0] for name, result in results.items()}
    print_table(
        "Median ms", {name: {k: f"{s * 1e3:.2f}" for k, s in of.items()} for name, of in times.items()}
    )
    print_table("Ratio", {name: ratios(*result) for name, result in results.items()})
    if args.chart:
        draw(times, title, args.chart)


if __name__ == "__main__":
    main()
