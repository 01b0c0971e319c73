"""Train the demo model with AdamW and with Muon, each at its best of a few rates.

    python -m benchmarks.muon_loss [--plot docs/images/muon.png]

The rate is chosen on the first seed. torch's Muon, where there is one, then runs at the rate chosen for ours.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch

from examples import demo
from optfactory import build_optimizer

RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
REPORTS = 10


def held_out_losses(algorithm: str, lr: float, seed: int, steps: int) -> list[float]:
    """The hidden matrices go to `algorithm`, and the rest to AdamW. The seed also chooses the held-out text."""
    torch.manual_seed(seed)
    model, rows = demo.load(None)
    held_out, rows = rows[: 8 * demo.BATCH], rows[8 * demo.BATCH :]
    rule: dict[str, Any] = {"role": "matrix", "optimizer": algorithm}
    if "muon" in algorithm:
        rule["adjust_lr_fn"] = "match_rms_adamw"
    config = {
        "name": "decoupled_adamw",
        "lr": lr,
        "weight_decay": 0,
        "schedule": {"name": "cosine", "warmup": "10%"},
        "clip_grad_norm": 1.0,
        "param_groups": [rule],
    }
    optimizer, losses = build_optimizer(model, config, total_steps=steps), []
    for step, batch in enumerate(torch.randint(len(rows), (steps, demo.BATCH)), 1):
        demo.loss_of(model, rows[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step * REPORTS % steps < REPORTS:
            losses.append(demo.evaluate(model, held_out))
    return losses


def plot(curves: dict[str, list[list[float]]], steps: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (label, runs), style in zip(curves.items(), ("-", "-", "--"), strict=False):
        losses = torch.tensor(runs)
        at = torch.arange(1, losses.shape[1] + 1) * steps / losses.shape[1]
        axes.plot(at, losses.mean(0), style, label=label)
        axes.fill_between(at, losses.amin(0), losses.amax(0), alpha=0.15)
    axes.set(xlabel="step", ylabel="held-out loss, nats a byte")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", default=200, type=int)
    parser.add_argument("--seeds", default=3, type=int)
    parser.add_argument("--plot", help="a file for the curves; needs matplotlib")
    args = parser.parse_args(argv)

    def run(algorithm: str, lr: float, seed: int) -> list[float]:
        losses = held_out_losses(algorithm, lr, seed, args.steps)
        print(f"{algorithm:16} lr {lr:<6g} seed {seed}: {losses[-1]:.3f}", flush=True)
        return losses

    curves = {}
    for algorithm in ("decoupled_adamw", "decoupled_muon"):
        sweep = {lr: run(algorithm, lr, 0) for lr in RATES}
        best = min(RATES, key={lr: losses[-1] for lr, losses in sweep.items()}.__getitem__)
        others = [run(algorithm, best, seed) for seed in range(1, args.seeds)]
        curves[f"{algorithm}, lr {best:g}"] = [sweep[best], *others]
    if hasattr(torch.optim, "Muon"):
        curves[f"torch's muon, lr {best:g}"] = [run("muon", best, seed) for seed in range(args.seeds)]
    if args.plot:
        plot(curves, args.steps, args.plot)


if __name__ == "__main__":
    main()
