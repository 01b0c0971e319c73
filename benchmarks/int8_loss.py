"""Train the demo's models with eight-bit and with float32 state, and compare their held-out losses.

    python -m benchmarks.int8_loss                                  # the built-in model, from scratch
    python -m benchmarks.int8_loss --model distilbert/distilgpt2    # a fine-tune

Two runs with one seed have the same initial weights, batches and dropout.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from examples import demo
from optfactory import build_optimizer

HELD_OUT_ROWS = 128
BLOCKS: dict[str, dict[str, Any]] = {
    "AdamW": {"name": "decoupled_adamw", "lr": 2e-3},
    "AdamW, beta2 0.999": {"name": "decoupled_adamw", "lr": 2e-3, "betas": [0.9, 0.999]},
    "LionW": {"name": "decoupled_lionw", "lr": 4e-4},
    "SGDW": {"name": "decoupled_sgdw", "lr": 0.2, "momentum": 0.9},
    "Muon and AdamW": {"name": "decoupled_adamw", "lr": 2e-3},
}
FINE_TUNING = 1 / 20
"""The share of those rates that a pretrained model gets."""


def held_out_loss(model: nn.Module, rows: Tensor, block: dict[str, Any], steps: int, batch: int) -> float:
    held_out, rows = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    recipe = {"schedule": {"name": "cosine", "warmup": "10%", "floor": 0.1}, "clip_grad_norm": 1.0}
    optimizer = build_optimizer(model.train(), block | recipe, total_steps=steps)
    for chosen in torch.randint(len(rows), (steps, batch)):
        demo.loss_of(model, rows[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return demo.evaluate(model, held_out)


def compare(model_name: str | None, algorithm: str, seed: int, steps: int, batch: int) -> list[float]:
    """The losses with float32 and with eight-bit state."""
    torch.manual_seed(seed)
    model, rows = demo.load(model_name)
    losses = []
    for state_dtype in ("float32", "int8"):
        block = BLOCKS[algorithm] | {"state_dtype": state_dtype}
        block["lr"] *= FINE_TUNING if model_name else 1
        if "Muon" in algorithm:
            block["param_groups"] = [
                {"role": "matrix", "optimizer": "decoupled_muon", "state_dtype": state_dtype}
            ]
        torch.manual_seed(seed)
        losses.append(held_out_loss(copy.deepcopy(model), rows, block, steps, batch))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a causal language model's Hugging Face name or folder")
    parser.add_argument("--algorithm", choices=BLOCKS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=demo.BATCH)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print("| Held-out loss | float32 | int8 | Difference | For each seed |\n" + "| --- " * 5 + "|")
    for algorithm in args.algorithm or BLOCKS:
        pairs = [compare(args.model, algorithm, seed, args.steps, args.batch) for seed in range(args.seeds)]
        exact, coded = map(statistics.mean, zip(*pairs, strict=True))
        each = ", ".join(f"{second / first - 1:+.2%}" for first, second in pairs)
        print(f"| {algorithm} | {exact:.4f} | {coded:.4f} | {coded / exact - 1:+.2%} | {each} |", flush=True)


if __name__ == "__main__":
    main()
