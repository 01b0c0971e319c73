"""torchtitan's `Trainer` on one rank."""

import json
import math
import sys
from dataclasses import dataclass
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.integrations import titan  # isort: skip  # It must come before torchtitan.
from optfactory import ConfigError, ConfigWarning, current_stage
from optfactory._cli import main
from optfactory.integrations.torchtitan import OptimizersContainer, configure_optimizer
from tests.integrations.pages import blocks, save_files
from tests.integrations.titan import (
    BATCH,
    IS_0_3,
    LENGTH,
    OWN_ADAMW,
    STAGED,
    Run,
    assert_close,
    checkpointing,
    clipping,
    differing,
    new_config,
    resumed,
    scheduling,
    staged_by_hand,
)

SCHEDULED = {**OWN_ADAMW, "schedule": [{"from": 1, "to": 0.4}]}
# 0.4 refuses to load the scheduler without the optimizer.
EXCLUSIONS = [("lr_scheduler", 1, 6), ("optimizer", 0.6, 2)][: 2 if IS_0_3 else 1]


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def saved_run(factory, block):
    folder = factory.mktemp("run")
    run = Run(new_config(block, folder=folder)).train()
    run.folder = folder
    return run


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """With torchtitan's own optimizer."""
    return saved_run(tmp_path_factory, None)


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    return saved_run(tmp_path_factory, STAGED)


def without(block, *keys):
    return {key: value for key, value in block.items() if key not in keys}


# Training.


def test_the_same_settings_give_the_bits_of_its_own_adamw(own):
    run = Run(new_config(OWN_ADAMW)).train()
    assert not differing(run.weights(), own.weights())
    assert run.logged("lr/default") == run.logged("lr/AdamW") == own.logged("lr/AdamW")


def test_stages_a_schedule_and_clipping_are_those_of_a_run_by_hand(staged):
    assert_close(staged, staged_by_hand(new_config()))
    assert staged.logged("lr/default") == pytest.approx([8e-4 * (1 - 0.1 * step) for step in range(6)])


@pytest.mark.parametrize("more", [{}, {"monitor_every": 2}], ids=["by torchtitan", "handed over"])
def test_its_scheduler_and_its_limit_apply_where_the_block_has_none(more):
    config = new_config(without(STAGED, "schedule", "clip_grad_norm") | more)
    clipping(config).max_norm = 0.5
    assert_close(Run(config).train(), staged_by_hand(new_config(), is_scheduled=False))
    assert clipping(config).max_norm == 0.5


def test_the_blocks_limit_replaces_its_own(staged):
    config = new_config(STAGED)
    clipping(config).max_norm = 0.01
    assert not differing(Run(config).train().weights(), staged.weights())


def test_frozen_rows_stay_out_of_its_clipped_norm():
    block = {"name": "sgd", "lr": 1, "train_only": {"role": "head", "rows": "0-7"}}
    config = new_config(block, steps=1)
    clipping(config).max_norm, scheduling(config).warmup_steps = 0.01, 1
    run = Run(config)
    before = run.weights()["lm_head.weight"]
    moved = run.train().weights()["lm_head.weight"] - before
    assert moved[:8].norm().item() == pytest.approx(0.01, rel=1e-3)
    assert not moved[8:].any()


def test_the_head_trains_alone_under_the_chunked_loss():
    def trained(loss_of):
        config = new_config({**OWN_ADAMW, "eps": 1e-3, "train_only": {"role": "head"}}, steps=3)
        config.loss.num_chunks = 2
        config.loss = loss_of(config)
        run = Run(config)
        before = run.weights()
        assert differing(before, run.train().weights()) == {"lm_head.weight"}
        return run

    assert_close(trained(lambda config: config.loss), trained(lambda config: config.loss.loss_fn))


@pytest.mark.parametrize("duration", ["3", "25%", f"{3 * 2 * BATCH}sp", f"{3 * 2 * BATCH * LENGTH}tok"])
def test_durations_follow_the_config_as_it_is_at_the_build(duration):
    config = new_config({**OWN_ADAMW, "schedule": [{"from": 1, "to": 0.25, "steps": duration}]})
    config.training.steps = 12
    if IS_0_3:
        config.training.global_batch_size = 2 * BATCH
    else:
        config.training.num_tokens_per_train_step = 2 * BATCH * LENGTH
    assert Run(config).train(until=2).logged("lr/default") == pytest.approx([8e-4, 6e-4])


def test_its_schedulers_total_steps_is_the_length_of_a_run_that_stops_early():
    config = new_config(SCHEDULED, steps=2)
    scheduling(config).total_steps = 12
    assert Run(config).train().logged("lr/default") == pytest.approx([8e-4, 8e-4 * 0.95])


def test_metrics_have_each_measurement_once_and_each_groups_rate():
    rules = [{"name": "head", "role": "head", "lr_scale": 2}]
    config = new_config({**SCHEDULED, "monitor_every": 3, "param_groups": rules}, steps=8)
    config.metrics.log_freq = 2
    logs = Run(config).train().logs
    assert [step for step, metrics in logs.items() if "update_norm/head" in metrics] == [4, 6]
    assert logs[2]["lr/head"] == 2 * logs[2]["lr/default"] == pytest.approx(16e-4 * (1 - 0.6 / 8))
    assert logs[4]["lr/head"] == pytest.approx(16e-4 * (1 - 0.6 * 3 / 8))
    # Both are from before the clipping, to torchtitan's limit of 1.
    assert math.hypot(logs[6]["grad_norm/head"], logs[6]["grad_norm/default"]) == pytest.approx(
        logs[6]["grad_norm"], rel=1e-4
    )
    assert logs[6]["grad_norm"] > 1


def test_the_logged_rate_has_the_stages_scale(own):
    stages = [{"name": "slow", "steps": 1, "lr_scale": 0.5}, {"name": "rest"}]
    rates = Run(new_config({**OWN_ADAMW, "stages": stages})).train(until=2).logged("lr/default")
    assert rates == [own.logs[1]["lr/AdamW"] * 0.5, own.logs[2]["lr/AdamW"]]


# Checkpoints.


@pytest.mark.parametrize("step", [2, 4])
def test_a_staged_run_resumes_bit_for_bit(staged, step):
    run = resumed(new_config(STAGED, folder=staged.folder), step)
    assert not differing(run.weights(), staged.weights())
    # The head is frozen by now, and keeps its moments all the same.
    torch.testing.assert_close(
        *(each.optimizer.state_dict()["state"] for each in (run, staged)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "block",
    [
        without(STAGED, "schedule", "clip_grad_norm"),
        {"name": "decoupled_adamw", "state_dtype": "int8", "skip_spikes": {"sigma": 0.1, "window": 4}},
        {"name": "prodigyopt.Prodigy", "schedule": {"name": "cosine"}},
    ],
    ids=["stages under its scheduler", "int8 and spikes", "a class that counts in its groups"],
)
def test_other_blocks_resume_bit_for_bit(block, tmp_path):
    unbroken = Run(new_config(block, folder=tmp_path)).train()
    assert not differing(resumed(new_config(block, folder=tmp_path), 2).weights(), unbroken.weights())


def test_a_checkpoint_of_its_own_adamw_resumes_bit_for_bit(own):
    groups = {"param_groups": [{"name": "norms", "role": "norm"}]}
    assert not differing(
        resumed(new_config(OWN_ADAMW | groups, folder=own.folder), 2).weights(), own.weights()
    )


def test_our_adamw_takes_the_moments_of_its_own(own):
    block = {**without(OWN_ADAMW, "fused"), "backend": "reference"}
    run = resumed(new_config(block, folder=own.folder), 4)
    assert type(run.optimizer).__module__.startswith("optfactory")
    assert_close(run, own)


def test_its_own_adamw_resumes_from_our_checkpoint(own, tmp_path):
    Run(new_config(OWN_ADAMW, folder=tmp_path)).train(until=2)
    assert not differing(resumed(new_config(folder=tmp_path), 2).weights(), own.weights())


def test_a_schedule_and_stages_join_a_checkpoint_without_any_at_its_step(own):
    run = resumed(new_config(STAGED, folder=own.folder), 4)
    assert run.logged("lr/default") == pytest.approx([8e-4 * 0.6, 8e-4 * 0.5])
    assert current_stage(run.optimizer) == "bottom"


def test_changed_settings_hold_from_the_first_step_under_its_scheduler(own, tmp_path):
    Run(new_config(OWN_ADAMW, folder=tmp_path)).train(until=2)
    run = resumed(new_config({**OWN_ADAMW, "lr": 4e-4, "weight_decay": 0.2}, folder=tmp_path), 2)
    assert run.logged("lr/default") == pytest.approx([rate / 2 for rate in own.logged("lr/AdamW")[2:]])
    assert run.optimizer.param_groups[0]["weight_decay"] == 0.2


def test_a_changed_rate_holds_from_the_first_step_under_the_blocks_schedule(staged):
    run = resumed(new_config({**STAGED, "lr": 4e-4}, folder=staged.folder), 4)
    assert run.logged("lr/default") == pytest.approx([4e-4 * 0.6, 4e-4 * 0.5])


@pytest.mark.parametrize(("excluded", "factor", "count"), EXCLUSIONS)
def test_the_schedule_or_the_moments_start_anew_if_excluded_from_loading(staged, excluded, factor, count):
    config = new_config(STAGED, folder=staged.folder)
    checkpointing(config).exclude_from_loading = [excluded]
    run = resumed(config, 4)
    assert run.logs[5]["lr/default"] == pytest.approx(8e-4 * factor)
    assert run.optimizer.state[run.engine.model_parts[0].norm.weight]["step"] == count


def test_a_longer_run_warns_that_the_schedule_has_changed(staged):
    with pytest.warns(
        ConfigWarning, match=r"(?s)its schedule was .* from step 4 .* use exclude_from_loading"
    ):
        resumed(new_config(STAGED, folder=staged.folder, steps=7), 4)


def test_another_algorithm_does_not_take_the_moments(staged):
    block = without(STAGED, "betas", "eps", "fused") | {"name": "sgd", "momentum": 0.9}
    with pytest.raises(ConfigError, match=r"optimizer checkpoint: the state of .* not from sgd"):
        resumed(new_config(block, folder=staged.folder), 4)


def test_parameters_that_move_to_another_algorithm_are_named(staged):
    rule = {"modules": "layers.1.attention.wo", "optimizer": "sgd", "momentum": 0.9, "weight_decay": 0}
    with pytest.warns(ConfigWarning, match=r"the state of layers.1.attention.wo.weight does not fit"):
        resumed(new_config({**STAGED, "param_groups": [rule]}, folder=staged.folder), 4)


def test_lost_state_is_refused(staged):
    flat = {key: value for key, value in staged.container.state_dict().items() if "state.norm." not in key}
    with pytest.raises(ConfigError, match=r"the state of norm.weight is missing"):
        Run(new_config(STAGED)).container.load_state_dict(flat)


# The manual.


def test_the_manuals_example_trains_and_its_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_files("torchtitan.md")
    # The recipe that it starts from becomes ours, which runs on a CPU.
    config = new_config(steps=10)
    recipes = SimpleNamespace(llama3_debugmodel=lambda: config)
    monkeypatch.setitem(sys.modules, "torchtitan.models.llama3.config_registry", recipes)
    for command in blocks("torchtitan.md", "text")[1].splitlines():
        assert main(command.split()[1:]) == 0
        assert "lm_head" in capsys.readouterr().out
    run = Run(sys.modules.pop("my_runs").staged())
    before = run.weights()
    assert differing(before, run.train(until=3).weights()) == {"lm_head.weight"}
    held = {name for name in before if name.startswith(("tok_embeddings.", "layers.0.attention."))}
    assert differing(before, run.train(until=5).weights()) == before.keys() - held


# Refusals.


def with_cuda_graphs(block):
    config = new_config(block)
    config.training.disable_cuda_graphs = False
    return config


def test_stages_that_switch_parameters_are_refused_under_cuda_graphs():
    with pytest.raises(ConfigError, match=r"stages: .*CUDA graph(.|\n)*training.disable_cuda_graphs = True"):
        with_cuda_graphs(STAGED).build()


def test_freezing_and_stages_that_only_scale_may_have_cuda_graphs():
    stages = [{"name": "slow", "steps": 1, "lr_scale": 0.5}, {"name": "rest"}]
    assert Run(with_cuda_graphs({**STAGED, "stages": stages})).train(until=2).steps == 2


def test_step_in_backward_is_refused():
    with pytest.raises(ConfigError, match="step_in_backward: torchtitan"):
        new_config({"name": "adamw", "step_in_backward": True}).build()


def test_a_fault_in_the_block_names_its_line(write):
    path = write("name: adamw\nfrozen_modules: tik_embeddings\n")
    with pytest.raises(ConfigError, match=r"train.yaml:2: frozen_modules(.|\n)*tok_embeddings"):
        new_config(path).build()


def test_another_container_is_not_replaced():
    @dataclass(kw_only=True, slots=True)
    class Other(OptimizersContainer.Config):
        pass

    config = new_config()
    (config if IS_0_3 else config.optim).optimizer = Other()
    with pytest.raises(ConfigError, match="Other, whose own behaviour would be lost"):
        configure_optimizer(config, OWN_ADAMW)


def test_only_the_trainer_builds_it():
    config = new_config(OWN_ADAMW)
    with pytest.raises(ConfigError, match="only torchtitan's Trainer"):
        (config if IS_0_3 else config.optim).optimizer.build(model_parts=[torch.nn.Linear(2, 2)])


# What only one release has.

if IS_0_3:

    @pytest.mark.parametrize("is_file", [False, True])
    def test_the_block_survives_its_command_line_and_follows_it(is_file, write, monkeypatch):
        from torchtitan.config import ConfigManager

        block = write(json.dumps(SCHEDULED)) if is_file else SCHEDULED
        monkeypatch.setattr(titan, "recipe", lambda: new_config(block), raising=False)
        words = ["--module", titan.__name__, "--config", "recipe", "--training.steps", "3"]
        config = ConfigManager().parse_args(words)
        assert json.dumps(config.to_dict()["optimizer"]).count("train.yaml" if is_file else "adamw") == 1
        assert Run(config).train().logged("lr/default") == pytest.approx([8e-4, 8e-4 * 0.8, 8e-4 * 0.6])

else:

    def test_a_captured_step_and_skipping_what_is_not_finite_are_refused_together():
        config = with_cuda_graphs({**OWN_ADAMW, "on_nonfinite": "skip"})
        config.optim.enable_cuda_graph = True
        with pytest.raises(ConfigError) as refusal:
            config.build()
        assert "optim.enable_cuda_graph: " in str(refusal.value)
        assert "on_nonfinite: torchtitan 0.4 stops" in str(refusal.value)

    def test_its_moving_average_follows_the_parameters_of_every_stage(staged):
        from torchtitan.components.optim import EMA

        config = new_config(STAGED)
        config.optim.ema = EMA.Config(decays=[0.5])
        run = Run(config).train()
        assert not differing(run.weights(), staged.weights())
        averaged = " ".join(run.engine.optim.ema.state_dict())
        assert "layers.0.ffn_norm" in averaged
        assert "tok_embeddings" not in averaged

    def test_a_staged_run_resumes_through_its_other_checkpointer(staged, tmp_path, monkeypatch):
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
        from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

        # Not every file system takes direct I/O.
        buffered = LocalFileSystemStorageConfig(use_direct_io=False)
        init = partialmethod(TorchCheckpointingManager.__init__, storage_config=buffered)
        monkeypatch.setattr(TorchCheckpointingManager, "__init__", init)

        def config():
            config = new_config(STAGED, folder=tmp_path)
            config.checkpointer = TorchCheckpointingManager.Config(interval=2, keep_latest_k=0)
            return config

        Run(config()).train(until=4)
        assert not differing(resumed(config(), 4).weights(), staged.weights())
