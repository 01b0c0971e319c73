"""The benchmarks run, at a size that says nothing about speed."""

import pytest
import torch

from benchmarks import contenders, int8_loss, low_precision, step
from optfactory.optim import DecoupledAdamW


@pytest.mark.filterwarnings("ignore:Parameter `foreach` is deprecated")
def test_the_step_benchmark_runs_and_a_step_needs_next_to_no_memory():
    cpu = torch.device("cpu")
    peers = contenders.installed_peers(cpu)
    times, memory = step.measure([(1000, 1000)] * 2, peers, seconds=0, device=cpu)
    fastest = min(("lion-pytorch", "optimi Lion"), key=times.get)
    assert step.ratios(times, memory)["optfactory LionW, against its fastest peer"].endswith(fastest)
    assert 0 < memory < 0.01


def test_bfloat16_state_follows_the_loss_curve_of_float32():
    exact, narrow = (
        low_precision.held_out_losses(DecoupledAdamW, *low_precision.VARIANTS[name], steps=4)
        for name in ("float32", "bfloat16 state")
    )
    assert exact[-1] < exact[0] - 0.05
    assert narrow == pytest.approx(exact, abs=0.005)


def test_eight_bit_state_follows_the_loss_of_float32():
    exact, coded = int8_loss.compare(None, "Muon and AdamW", seed=0, steps=10, batch=2)
    assert coded != exact
    assert coded == pytest.approx(exact, rel=0.005)
