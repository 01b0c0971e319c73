"""torchtitan's `Trainer` on two ranks. Each test starts its ranks once, and makes several runs on them."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.muon import exact_direction
from tests.integrations.titan import (
    BATCH,
    IS_0_3,
    LENGTH,
    OWN_ADAMW,
    STAGED,
    Run,
    assert_close,
    clipping,
    differing,
    new_config,
    resumed,
    staged_by_hand,
    whole,
)
from tests.ranks import run_on_ranks

MUON = Path(__file__).parents[2] / "yamls" / "muon.yaml"
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "1F1B"}
INTERLEAVED = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "Interleaved1F1B"}
LAYOUTS = {
    "FSDP2, the whole debug model": {"layers": 6},
    "tensor parallel": {"tensor_parallel_degree": 2},
    "pipeline": PIPELINE,
    "two parts on each rank": {**INTERLEAVED, "layers": 4},
}


def train_and_resume(folder, layout):
    short = {**layout, "layers": min(layout.get("layers", 2), 4), "steps": 3, "folder": folder / "own"}
    own = Run(new_config(**short)).train()
    ours = resumed(new_config(OWN_ADAMW, **short), 2)
    assert not differing(ours.weights(), own.weights())

    staged = Run(new_config(STAGED, **layout, folder=folder)).train()
    assert_close(staged, staged_by_hand(new_config(**layout)))
    # One checkpoint of each stage. Larger models take long, and have only the later.
    for step in (4,) if "layers" in layout else (2, 4):
        assert not differing(
            resumed(new_config(STAGED, **layout, folder=folder), step).weights(), staged.weights()
        )
    return len(staged.engine.model_parts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_takes_over_from_its_own_adamw_and_a_staged_run_resumes_bit_for_bit(layout, tmp_path):
    parts = run_on_ranks(train_and_resume, tmp_path, LAYOUTS[layout])
    assert parts == [2 if layout == "two parts on each rank" else 1] * 2


def vary_the_pipeline(folder):
    # torchtitan's limit must leave out the gradients that frozen parameters get in a pipeline.
    block = {key: value for key, value in STAGED.items() if key != "clip_grad_norm"}
    config = new_config(block, **PIPELINE, layers=4, folder=folder)
    clipping(config).max_norm = 0.5
    saved = Run(config).train()
    assert_close(saved, staged_by_hand(new_config(**PIPELINE, layers=4)))

    everything = [None, None]
    dist.all_gather_object(everything, saved.weights())
    found = resumed(new_config(STAGED, **INTERLEAVED, layers=4, folder=folder), 4).weights()
    expected = {name: (everything[0] | everything[1])[name] for name in found}
    assert found.keys() != saved.weights().keys()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_pipeline_clips_to_its_limit_and_resumes_under_another_split(tmp_path):
    run_on_ranks(vary_the_pipeline, tmp_path)


def train_the_head(folder):
    tokens = 2 * 2 * BATCH * LENGTH
    block = {
        **OWN_ADAMW,
        "train_only": {"role": "head"},
        "drop_frozen": True,
        "monitor_every": 3,
        "schedule": [{"from": 1, "to": 0.5, "steps": f"{tokens}tok"}],
    }
    results = []
    for name, layout in {"FSDP2": {}, "pipeline": PIPELINE}.items():
        run = Run(new_config(block, **layout, steps=4, folder=folder / name))
        before = run.weights()
        after = run.train().weights()
        again = resumed(new_config(block, **layout, steps=4, folder=folder / name), 2)
        assert not differing(again.weights(), after)
        assert "grad_norm/default" in again.logs[3]
        results.append((differing(before, after), run.logs[2]["lr/default"]))
    return results


def test_the_head_trains_alone_also_where_a_rank_has_nothing_to_train(tmp_path):
    first, last = run_on_ranks(train_the_head, tmp_path)
    # Two data-parallel ranks take twice the tokens in a step.
    sharded, in_pipeline = pytest.approx(8e-4 * 0.75), pytest.approx(8e-4 * 0.875)
    assert first == [({"lm_head.weight"}, sharded), (set(), in_pipeline)]
    assert last == [({"lm_head.weight"}, sharded), ({"lm_head.weight"}, in_pipeline)]


def train_experts(folder, layout):
    def config():
        return new_config(MUON, recipe="deepseek_v3.deepseek_v3_debugmodel", steps=3, folder=folder, **layout)

    run = Run(config())
    before, first_step = run.weights(), {}

    def keep_first_step(*_):
        if not first_step:
            hidden = next(group for group in run.optimizer.param_groups if group["name"] == "hidden")
            grads = {
                name: whole(p.grad) for name, p in zip(hidden["param_names"], hidden["params"], strict=True)
            }
            first_step.update(grads=grads, weights=run.weights(), lr=hidden["lr"])

    run.optimizer.register_step_post_hook(keep_first_step)
    run.train()
    assert differing(before, run.weights()) == before.keys()
    assert not any("router" in name for name in first_step["grads"])
    stacks = {name: grad for name, grad in first_step["grads"].items() if grad.ndim > 2}
    assert any("routed_experts" in name for name in stacks)
    for name, grad in stacks.items():
        moved = (before[name] - first_step["weights"][name]).flatten(0, -3)
        for found, matrix in zip(moved, grad.flatten(0, -3), strict=True):
            if matrix.any():
                expected = exact_direction(matrix.double()).flatten()
                assert torch.cosine_similarity(found.flatten().double(), expected, 0) > 0.9
    # Its hook on the optimizer's step balances the experts.
    buffers = run.engine.model_parts[0].named_buffers()
    assert next(whole(buffer) for name, buffer in buffers if "expert_bias" in name).any()
    assert not differing(resumed(config(), 2).weights(), run.weights())


# Only this back end, which 0.4 has dropped, sends tokens to other ranks' experts in a way that gloo has.
EXPERT_PARALLEL = [{"expert_parallel_degree": 2, "spmd_backend": "partial_dtensor"}] if IS_0_3 else []


@pytest.mark.parametrize("layout", [{}, *EXPERT_PARALLEL], ids=lambda each: "experts" if each else "FSDP2")
def test_the_muon_recipe_trains_its_mixture_of_experts(layout, tmp_path):
    run_on_ranks(train_experts, tmp_path, layout)
