"""torchtitan's real `Trainer` on CPUs. What is replaced here is the device, the attention kernel and the data."""

import importlib
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

# torchtitan picks its device when it is first imported, and takes CUDA if it finds none.
with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    importlib.import_module("torchtitan.tools.utils").get_local_device = lambda: torch.device("cpu")

import torchtitan.distributed
import torchtitan.trainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.models.common import attention

from optfactory import ConfigWarning
from optfactory.integrations.torchtitan import configure_optimizer

IS_0_3 = torchtitan.__version__.startswith("0.3.")
if IS_0_3:
    from torchtitan.components.dataloader import BaseDataLoader
else:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.config.parallelism import ParallelismConfig

LENGTH, BATCH = 8, 4
"""The tokens in a sample, and the samples that a data-parallel rank takes in one forward and backward pass."""


def _nothing(*args, **kwargs):
    return None


vars(torch.cpu).update(
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=_nothing,
    empty_cache=_nothing,
)
torchtitan.trainer.dist_utils.set_pg_timeouts = _nothing
torchtitan.trainer.time = SimpleNamespace(perf_counter=torchtitan.trainer.time.perf_counter, sleep=_nothing)
# torchtitan sums the gradients by setting a divisor of 1, and gloo can only reduce by a plain sum.
_set_divisor = FSDPModule.set_gradient_divide_factor


def _set_divisor_for_gloo(module, divisor):
    module.set_force_sum_reduction_for_comms(True)
    _set_divisor(module, divisor)


FSDPModule.set_gradient_divide_factor = _set_divisor_for_gloo

_Meshes = torchtitan.distributed.ParallelDims if IS_0_3 else torchtitan.distributed.ParallelismContext
_new_meshes, _last_meshes = _Meshes.from_config, {}


def _meshes_for(parallelism, *args, **kwargs):
    """DTensor's cache hands out the mesh of an earlier `Trainer`, which FSDP2 refuses. Filling it anew is slow."""
    if (key := repr(parallelism)) not in _last_meshes:
        _last_meshes.clear()
        _clear_sharding_prop_cache()
        _last_meshes[key] = _new_meshes(parallelism, *args, **kwargs)
    return _last_meshes[key]


_Meshes.from_config = _meshes_for


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = _nothing


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, local_batch_size=None, num_tokens_per_microbatch=None, **_):
        self.rank, self.taken = dp_rank, 0
        self.shape = (local_batch_size, LENGTH) if IS_0_3 else (num_tokens_per_microbatch,)

    def __iter__(self):
        while True:
            self.taken += 1
            generator = torch.Generator().manual_seed(self.taken * 10 + self.rank)
            tokens = torch.randint(64, self.shape, generator=generator)
            labels, count = (tokens + 1) % 64, torch.tensor(tokens.numel())
            positions = torch.arange(tokens.numel()).view(self.shape) % LENGTH
            if IS_0_3:
                yield {"input": tokens, "positions": positions}, labels
            else:
                yield TokenizedTrainingMicrobatch(
                    input=tokens,
                    labels=labels,
                    positions=positions,
                    padding_mask=torch.zeros(self.shape, dtype=torch.bool),
                    loss_token_counts=count,
                    routing_token_counts=count[None],
                )

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state_dict):
        self.taken = state_dict["taken"]


if not IS_0_3:

    class PlainAttention(attention.InnerAttention):
        @dataclass(kw_only=True, slots=True)
        class Config(attention.InnerAttention.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
            heads_first = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
            return torch.nn.functional.scaled_dot_product_attention(
                *heads_first, is_causal=True, scale=scale, enable_gqa=enable_gqa
            ).transpose(0, 1)


def new_config(
    block=None, *, recipe="llama3.llama3_debugmodel", layers=2, steps=6, folder=None, **parallelism
):
    """One of torchtitan's debug recipes. With a `folder`, it saves after every second step and resumes from there."""
    family, name = recipe.split(".")
    is_pipeline = "pipeline_parallel_degree" in parallelism
    if IS_0_3:
        config = getattr(importlib.import_module(f"torchtitan.models.{family}.config_registry"), name)()
        for key, value in {"expert_parallel_degree": 1, **parallelism}.items():
            setattr(config.parallelism, key, value)
        config.training.local_batch_size, config.training.seq_len = BATCH, LENGTH
        config.checkpoint.enable, model = bool(folder), config.model_spec.model
    else:
        parallelism = ParallelismConfig(num_pp_microbatches=BATCH if is_pipeline else 1, **parallelism)
        recipes = importlib.import_module(f"torchtitan_recipes.tests.models.{family}")
        config = getattr(recipes, name)(LENGTH, parallelism=parallelism)
        config.training.num_tokens_per_microbatch_per_dp_rank = LENGTH * (1 if is_pipeline else BATCH)
        config.checkpointer, model = CheckpointManager.Config() if folder else None, config.model
        model.local_compile_regions = []
    model.layers = model.layers[:layers]
    for layer in model.layers:
        kernel = attention.ScaledDotProductAttention if IS_0_3 else PlainAttention
        holder = layer.attention
        while hasattr(holder.inner_attention, "inner_attention"):
            holder = holder.inner_attention
        holder.inner_attention = kernel.Config(sharding_config=holder.inner_attention.sharding_config)
    config.tokenizer, config.dataloader = NoTokenizer.Config(), RandomTokens.Config()
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param, config.debug.seed, config.loss.num_chunks = "float32", 0, 1
    if folder:
        config.dump_folder = str(folder)
        saving = checkpointing(config)
        saving.interval, saving.keep_latest_k, saving.last_save_model_only = 2, 0, False
    if block is not None:
        configure_optimizer(config, block)
    return config


def checkpointing(config):
    return config.checkpoint if IS_0_3 else config.checkpointer


def scheduling(config):
    return config.lr_scheduler if IS_0_3 else config.optim.lr_scheduler


def clipping(config):
    """What has `max_norm`."""
    return config.training if IS_0_3 else config.optim


class Run:
    """A `Trainer`, with what it logs. A `ConfigWarning` is an error, on other ranks too."""

    def __init__(self, config):
        if dist.get_world_size() > 1:
            warnings.simplefilter("error", ConfigWarning)
        self.trainer = config.build()
        self.engine = self.trainer if IS_0_3 else self.trainer.engine
        self.container = (self.engine if IS_0_3 else self.engine.optim).optimizers
        self.optimizer, self.logs = self.container.optimizers[0], {}
        self.trainer.metrics_processor.logger.log = lambda metrics, step: self.logs.update({step: metrics})

    def train(self, until=None):
        if until is not None:
            self.trainer.should_continue_training = lambda: self.steps < until
        self.trainer.train()
        self.trainer.close()
        return self

    @property
    def steps(self):
        return self.engine.state_dict()["step"]

    def logged(self, key):
        return [metrics[key] for metrics in self.logs.values()]

    def weights(self):
        """Whole tensors, of this rank's parts."""
        return {
            name.replace("_checkpoint_wrapped_module.", ""): whole(param)
            for part in self.engine.model_parts
            for name, param in part.named_parameters()
        }


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def differing(first, second):
    assert first.keys() == second.keys()
    return {name for name in first if not torch.equal(first[name], second[name])}


OWN_ADAMW = {"name": "adamw", "lr": 8e-4, "betas": [0.9, 0.95], "weight_decay": 0.1, "fused": True}
"""What the debug recipes train with."""

STAGED = {
    **OWN_ADAMW,
    "eps": 1e-3,  # With a small one, Adam would hide a wrong clipping factor.
    "frozen_modules": "tok_embeddings,layers.0.attention",
    "schedule": [{"from": 1, "to": 0.4}],
    "clip_grad_norm": 0.5,
    "stages": [
        {"name": "top", "steps": 3, "disable_grad": {"layers": 0}},
        {"name": "bottom", "disable_grad": {"role": "head"}},
    ],
}


def staged_by_hand(config, is_scheduled=True):
    """`STAGED` with torchtitan's own AdamW and clipping, where a parameter is held by taking its gradient away."""
    clipping(config).max_norm = 0.5
    run, clip = Run(config), torchtitan.trainer.dist_utils.clip_grad_norm_

    def prepare_and_clip(*args, **kwargs):
        taken = len(run.prepared)
        held = ("tok_embeddings.", "layers.0.attention.", "layers.0." if taken < 3 else "lm_head.")
        for optimizer in run.container:
            group = optimizer.param_groups[0]
            group.update(eps=1e-3, lr=8e-4 * (1 - 0.6 * taken / 6) if is_scheduled else group["lr"])
            for name, param in zip(group["param_names"], group["params"], strict=True):
                param.grad = None if name.startswith(held) else param.grad
        run.prepared.append(clip(*args, **kwargs))
        return run.prepared[-1]

    run.prepared = []
    with mock.patch.object(torchtitan.trainer.dist_utils, "clip_grad_norm_", prepare_and_clip):
        run.train()
    assert min(run.prepared) > 0.5
    return run


def assert_close(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=1e-6)


def resumed(config, step):
    """From the checkpoint of that step, to the end, without saving again."""
    checkpointing(config).load_step, checkpointing(config).load_only = step, True
    run = Run(config).train()
    assert min(run.logs) == step + 1
    return run
