import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from examples.staged_task import BATCH, CONFIG, CUT, STEPS, new_model, rows
from optfactory import build_optimizer, load_config
from tests.integrations.trainers import as_launched, assert_close, plain_loop, train_with, weights_of
from tests.models import fill_gradients
from tests.oracle import oracle_optimizer, oracle_param_groups
from tests.ranks import run_on_ranks
from tests.saving import through_file

pytestmark = [pytest.mark.composer, pytest.mark.filterwarnings("ignore:::composer")]

MIXED = load_config(CONFIG) | {
    "param_groups": [{"role": "matrix", "optimizer": "sgd", "lr": 0.1, "weight_decay": 0}]
}


def warm_cosine(optimizer):
    def factor(step):
        done = max(step - 1, 0)  # Composer steps its schedulers before it counts the batch.
        return done / 2 if done < 2 else (1 + math.cos(math.pi * (done - 2) / (STEPS - 2))) / 2

    return LambdaLR(optimizer, factor)


def fit(trainer, **options):
    trainer.fit(**options)
    trainer.close()
    return weights_of(trainer.state.model)


def trainer_for(model, optimizer, folder, **options):
    from composer import Trainer
    from composer.optim import LinearScheduler
    from composer.utils import dist

    return Trainer(
        model=model,
        optimizers=optimizer,
        schedulers=LinearScheduler(),
        train_dataloader=DataLoader(rows(), BATCH // dist.get_world_size(), sampler=dist.get_sampler(rows())),
        max_duration=f"{STEPS}ba",
        save_folder=str(folder),
        save_filename="{batch}.pt",
        save_interval=f"{CUT}ba",
        progress_bar=False,
        device="cpu",
        **options,
    )


def test_the_example_resumes_in_a_later_stage(tmp_path, capsys):
    from examples.train_composer import main

    main(tmp_path)
    assert "equals the unbroken one" in capsys.readouterr().out


def test_microbatches_and_a_second_fit_equal_the_plain_loop(tmp_path):
    from composer.core import Callback

    from examples.train_composer import new_trainer

    class Pause(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 4:
                raise InterruptedError

    trainer = new_trainer(tmp_path, device_train_microbatch_size=2)
    trainer.state.callbacks.append(Pause())
    with pytest.raises(InterruptedError):
        trainer.fit()
    assert_close(fit(trainer), plain_loop(warm_cosine))


def test_optimizer_monitor_reports_each_parameter_at_its_own_groups_rate(tmp_path):
    from composer.callbacks import OptimizerMonitor
    from composer.loggers import InMemoryLogger

    from examples.train_composer import Model

    rules = [{"modules": "output", "lr_scale": 0.25}, {"role": "matrix", "optimizer": "sgd"}]
    model, logger = Model(), InMemoryLogger()
    optimizer = build_optimizer(model, {"name": "decoupled_lionw", "lr": 0.01, "param_groups": rules})
    monitor = OptimizerMonitor(batch_log_interval=1)
    fit(trainer_for(model, optimizer, tmp_path, callbacks=[monitor], loggers=[logger]))
    # Each element of a Lion's update is as large as the rate.
    for name, rate in {"model.output.weight": 0.0025, "model.norm.weight": 0.01}.items():
        expected = rate * model.get_parameter(name).numel() ** 0.5
        assert logger.data[f"l2_norm/update/{name}"][0][1] == pytest.approx(expected, rel=1e-4)
    assert "l2_norm/grad/model.layers.0.mlp.0.weight" in logger.data


BLOCKS = {
    "decoupled_lionw": {"lr": 1e-3, "betas": [0.9, 0.95]},
    "decoupled_adamw": {"lr": 1e-3, "eps": 1e-6},
    "decoupled_sgdw": {"lr": 0.1, "momentum": 0.9},
}
GROUPING = {
    "weight_decay": 1e-4,
    "disable_grad": ["pos_embeddings", r"layers\.0\.mlp"],
    "param_groups": [
        {"param_str_match": "norm", "weight_decay": 0.0},
        {"param_str_match": "output", "lr": 2e-3},
    ],
}


def ours(model, name):
    return build_optimizer(model, name, BLOCKS[name] | GROUPING)


def theirs(model, name):
    block = BLOCKS[name] | GROUPING
    arguments = {key: value for key, value in block.items() if key not in ("disable_grad", "param_groups")}
    return oracle_optimizer(name)(oracle_param_groups(model, block), **arguments)


@pytest.mark.parametrize(("saver", "loader"), [(theirs, ours), (ours, theirs), (ours, ours)])
@pytest.mark.parametrize("name", BLOCKS)
class TestCheckpointsCrossOver:
    def test_checkpoints_cross_over_in_composers_trainer(self, name, saver, loader, tmp_path):
        from examples.train_composer import Model

        model, other = Model(), Model()
        unbroken = fit(trainer_for(model, saver(model, name), tmp_path / "first"))
        path = str(tmp_path / "first" / f"{CUT}.pt")
        resumed = fit(trainer_for(other, loader(other, name), tmp_path / "second", load_path=path))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0 if saver is loader else 2e-6)

    def test_checkpoints_cross_over_as_plain_state_dicts(self, name, saver, loader):

        def train(model, optimizer, steps):
            for step in steps:
                fill_gradients(model, step)
                optimizer.step()
            return weights_of(model)

        model, other = new_model(), new_model()
        optimizer, resumed = saver(model, name), loader(other, name)
        train(model, optimizer, range(3))
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(through_file(optimizer.state_dict()))
        torch.testing.assert_close(train(other, resumed, range(3, 6)), train(model, optimizer, range(3, 6)))


def regrouped_for_fsdp():
    """Composer shards only on GPUs, so this calls its own code for the optimizer around a CPU sharding."""
    from composer.distributed.fsdp2_utils import sync_optimizer_and_model_params

    model = new_model().double()  # In float32, torch 2.7 on gloo sums the gradients and does not average.
    optimizer = build_optimizer(model, MIXED)
    with sync_optimizer_and_model_params(optimizer, model):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return train_with(model, optimizer, warm_cosine(optimizer))


def under_ddp(folder):
    from examples.train_composer import Model, new_trainer

    as_launched()
    trainer = new_trainer(folder / "first", device_train_microbatch_size=2)
    assert isinstance(trainer.state.model, torch.nn.parallel.DistributedDataParallel)
    unbroken = fit(trainer)
    path = str(folder / "first" / f"{CUT}.pt")
    resumed = fit(new_trainer(folder / "second", device_train_microbatch_size=2, load_path=path))
    model = Model()
    with pytest.raises(RuntimeError, match=r"(?s)all_stages_trainable.*optfactory\.integrations"):
        fit(trainer_for(model, build_optimizer(model, CONFIG), folder / "third"))
    return unbroken, resumed, regrouped_for_fsdp()


def test_a_fit_on_two_ranks_equals_one_process_and_resumes_on_two_or_one(tmp_path):
    from examples.train_composer import new_trainer

    (unbroken, resumed, sharded), other_rank = run_on_ranks(under_ddp, tmp_path)
    torch.testing.assert_close([resumed, *other_rank[:2]], [unbroken] * 3, rtol=0, atol=0)
    assert_close(unbroken, plain_loop(warm_cosine))
    assert_close(sharded, plain_loop(warm_cosine, new_model().double(), MIXED))
    assert_close(
        fit(new_trainer(tmp_path / "alone", load_path=str(tmp_path / "first" / f"{CUT}.pt"))), unbroken
    )


def under_fsdp2(folder):
    from composer.utils.parallelism import FSDP2Config, ParallelismConfig

    from examples.train_composer import new_trainer

    def sharded(name, **options):
        config = ParallelismConfig(fsdp2=FSDP2Config(device_mesh=init_device_mesh("cpu", (2,))))
        return fit(new_trainer(folder / name, parallelism_config=config, **options))

    as_launched()
    return sharded("first"), sharded("second", load_path=str(folder / "first" / f"ep0-ba{CUT}"))


def test_a_fit_under_fsdp2_equals_one_process_and_resumes(tmp_path):
    (unbroken, resumed), _ = run_on_ranks(under_fsdp2, tmp_path)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    # On gloo, torch 2.7 sums the two ranks' gradients and does not average. To Adam that is half the eps.
    assert_close(unbroken, plain_loop(warm_cosine, cfg=load_config(CONFIG, overrides=["eps=5e-7"])))
