"""How Composer's `OptimizerMonitor` combines the metrics of a sharded model's ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from optfactory._runtime.ranks import all_reduce, is_distributed

Metrics = dict[str, Any]


class ReducesMetrics:
    def pre_reduce_metrics(self, optimizer_metrics: Metrics) -> Metrics:
        """Square the norms, so that they add up over shards."""
        metrics = optimizer_metrics
        metrics.update({name: value**2 for name, value in metrics.items() if _is_norm(name)})
        return metrics

    def dist_reduce_metrics(self, optimizer_metrics: Metrics) -> Metrics:
        """Turn squared local norms into global ones, and average the rest over the ranks that have them."""
        metrics = optimizer_metrics
        names = sorted(metrics)
        if is_distributed():  # A rank has no metrics for a parameter of which it holds nothing.
            of_ranks: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(of_ranks, names)
            names = sorted(set().union(*of_ranks))
        sums = torch.tensor(
            [(float(metrics.get(name, 0)), name in metrics) for name in names], dtype=torch.float64
        )
        for name, (total, ranks) in zip(names, all_reduce(sums), strict=True):
            metrics[name] = total.sqrt() if _is_norm(name) else total / ranks
        return metrics


def _is_norm(name: str) -> bool:
    return name.startswith("l2_norm/")
