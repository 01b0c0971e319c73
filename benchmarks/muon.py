"""Time DecoupledMuon's step beside torch's and timm's Muon, and measure how accurate each one is.

    python -m benchmarks.muon

The optimizers take turns, so a change in the machine's load reaches all alike. A speed-up is the median, over
the turns, of a peer's time divided by ours. A peer that is not installed is left out.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory.optim import DecoupledMuon

Shapes = list[tuple[int, int]]
OURS = "optfactory"
GPT2_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SPECTRA: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "1/k": lambda k: 1 / k,
    "1/k^2": lambda k: k**-2,
    "1 to 1e-4": lambda k: 1e-4 ** (k / len(k)),
}


def optimizers() -> dict[str, Callable[..., Optimizer]]:
    """All set to the same algorithm."""
    classes: dict[str, Callable[..., Optimizer]] = {OURS: DecoupledMuon}
    if hasattr(torch.optim, "Muon"):
        classes["torch"] = torch.optim.Muon
    try:
        from timm.optim import Muon

        classes["timm"] = partial(Muon, ns_coefficients="original")
    except (ImportError, RuntimeError) as error:  # torchvision raises the second beside another torch.
        print(f"timm is left out: {error}")
    options = {"nesterov": True, "adjust_lr_fn": "match_rms_adamw"}
    return {name: partial(cls, **options) for name, cls in classes.items()}


def time_steps(
    makers: dict[str, Callable[..., Optimizer]], shapes: Shapes, seconds: float, device: torch.device
) -> dict[str, list[float]]:
    """The seconds of each step after the first. All move the same weights, and there are at least three turns."""
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    grads = [torch.randn_like(param) for param in params]
    made = {name: make(params, lr=1e-3, weight_decay=1e-5) for name, make in makers.items()}

    def timed(optimizer: Optimizer) -> float:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()  # timm overwrites it.
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    for optimizer in made.values():
        timed(optimizer)
    times: dict[str, list[float]] = {name: [] for name in made}
    end = time.perf_counter() + seconds
    while len(times[OURS]) < 3 or time.perf_counter() < end:
        for name, optimizer in made.items():
            times[name].append(timed(optimizer))
    return times


def exact_direction(grad: Tensor) -> Tensor:
    """Five iterations in float64, taken on the singular values."""
    left, values, right = torch.linalg.svd(grad.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def accuracy(
    makers: dict[str, Callable[..., Optimizer]], shape: tuple[int, int], spectrum: str, device: torch.device
) -> dict[str, tuple[float, float]]:
    """The first update's relative distance from the float64 iteration, and its largest singular value."""
    generator, side = torch.Generator().manual_seed(0), min(shape)
    left, right = (torch.linalg.qr(torch.randn(size, side, generator=generator))[0] for size in shape)
    grad = left * SPECTRA[spectrum](torch.arange(1.0, side + 1)) @ right.T
    exact, found = exact_direction(grad), {}
    for name, make in makers.items():
        param = nn.Parameter(torch.zeros(shape, device=device))
        param.grad = grad.to(device, copy=True)
        make([param], lr=1.0, weight_decay=0.0).step()
        direction = -param.detach().cpu().double() / (0.2 * max(shape) ** 0.5)
        largest = torch.linalg.matrix_norm(direction, 2).item()
        found[name] = ((direction - exact).norm() / exact.norm()).item(), largest
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--blocks", default=12, type=int, help="how many of GPT-2's 12 equal blocks")
    parser.add_argument("--seconds", default=20, type=float, help="for each kind of work")
    args = parser.parse_args(argv)
    makers = optimizers()
    peers = [name for name in makers if name != OURS]
    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads\n")

    print("| work | ms a step |", *(f"speed-up over {name} (range) |" for name in peers))
    print("| --- " * (2 + len(peers)) + "|")
    works = {
        f"GPT-2's hidden matrices, {args.blocks} blocks": GPT2_BLOCK * args.blocks,
        "256 matrices of 64x256": [(64, 256)] * 256,
    }
    for work, shapes in works.items():
        times = time_steps(makers, shapes, args.seconds, args.device)
        ratios = [[peer / own for peer, own in zip(times[name], times[OURS], strict=True)] for name in peers]
        cells = (f"{statistics.median(r):.2f}x ({min(r):.2f} to {max(r):.2f}) |" for r in ratios)
        print(f"| {work} | {1e3 * statistics.median(times[OURS]):.0f} |", *cells, flush=True)

    print("\nDistance from the float64 iteration, and the largest singular value:\n")
    print("| shape | singular values |", *(f"{name} |" for name in makers))
    print("| --- " * (2 + len(makers)) + "|")
    for shape in ((64, 256), (768, 3072)):
        for spectrum in SPECTRA:
            found = accuracy(makers, shape, spectrum, args.device).values()
            print(f"| {shape[0]}x{shape[1]} | {spectrum} |", *(f"{e:.3f}, {top:.2f} |" for e, top in found))


if __name__ == "__main__":
    main()
