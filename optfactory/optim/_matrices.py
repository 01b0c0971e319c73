"""Cut weights into Muon's matrices, and orthogonalize those of one shape together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optfactory.optim._newton_schulz import Iteration, orthogonalize, product_dtype


class Treatment(NamedTuple):
    """How one weight, or one expert of a fused weight, is split, orthogonalized and scaled."""

    output_dim: int
    split: int | tuple[int, ...]
    iteration: Iteration
    matches_adamw: bool
    repeats: int = 1
    """How often the parts alternate along the outputs. Each matrix gathers its outputs from all the repeats."""
    is_stack: bool = False
    """Whether a first dimension counts several matrices, each of which is treated so."""

    def sizes(self, outputs: int) -> tuple[int, ...]:
        return (outputs // self.split,) * self.split if isinstance(self.split, int) else self.split

    def parts(self, tensor: Tensor, dim: int) -> Sequence[Tensor]:
        """A view of each matrix. Where they alternate, its outputs are two dimensions, `dim` and the next."""
        sizes = self.sizes(tensor.shape[dim])
        if self.repeats > 1:
            tensor, dim = torch.unflatten(tensor, dim, (self.repeats, -1)), dim + 1
        return [tensor] if self.split == 1 else torch.split(tensor, [n // self.repeats for n in sizes], dim)

    def scale(self, outputs: int, inputs: int) -> float:
        """What `adjust_lr_fn` multiplies the learning rate by."""
        if self.matches_adamw:
            return 0.2 * math.sqrt(max(outputs, inputs))
        return math.sqrt(max(1, outputs / inputs))

    def cost(self, shape: Iterable[int]) -> int:
        """Roughly the number of multiplications in the iteration. Used to balance work across ranks."""
        sizes = list(shape)
        count = sizes.pop(0) if self.is_stack else 1
        outputs = sizes.pop(self.output_dim)
        sides = (sorted((rows, math.prod(sizes))) for rows in self.sizes(outputs))
        return (
            count
            * self.iteration.steps
            * sum(short**2 * min(10 * long + 5 * short, 6 * long + 11 * short) for short, long in sides)
        )


def batch_elements(device: torch.device) -> int:
    """How much is orthogonalized in one call: what stays in a CPU's cache, or what keeps a GPU busy."""
    return 2**19 if device.type == "cpu" else 2**25


def orthogonalize_each(weights: Iterable[tuple[Tensor, Treatment]]) -> None:
    """Replace each tensor, which has a whole weight's shape, by its scaled and orthogonalized matrices."""
    alike = defaultdict(list)
    unstacked = (
        (each, how) for tensor, how in weights for each in (tensor.unbind() if how.is_stack else [tensor])
    )
    for tensor, treatment in unstacked:
        dim = treatment.output_dim
        if dim and tensor.ndim > 2:  # A matrix may stay transposed, but a convolution's inputs get flattened.
            tensor, dim = tensor.transpose(0, 1), 0
        for part in treatment.parts(tensor, dim):
            alike[part.shape, dim, treatment].append(part)
    for (shape, dim, treatment), parts in alike.items():
        if not (size := shape.numel()):
            continue
        outputs = shape[dim] * (shape[dim + 1] if treatment.repeats > 1 else 1)
        rows, scale = shape[0] if dim else outputs, treatment.scale(outputs, size // outputs)
        device = parts[0].device
        dtype = torch.float64 if parts[0].dtype == torch.float64 else product_dtype(device)
        at_once = max(1, batch_elements(device) // size)
        for start in range(0, len(parts), at_once):
            chosen = parts[start : start + at_once]
            stack = torch.stack(chosen).reshape(len(chosen), rows, -1).to(dtype).contiguous()
            results = orthogonalize(stack, treatment.iteration, scale).reshape(-1, *shape)
            for part, result in zip(chosen, results.unbind(), strict=True):
                part.copy_(result)
            del stack, results, result  # Before the next batch makes its own.
