"""sentence-transformers' losses may own weights, such as the classifier of `SoftmaxLoss`.

They are outside the model, so its checkpoint, its DDP wrapper and its `zero_grad` all miss them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from optfactory.integrations._adapter import members, warn, with_member
from optfactory.integrations._module_copies import shallow_copy

_FILE = "loss_weights.pt"


def has_loss_module(trainer: Trainer) -> bool:
    """Whether it is one of sentence-transformers' trainers. Any other's `loss` need not be meant to train."""
    return any(cls.__module__.startswith("sentence_transformers.") for cls in type(trainer).__mro__)


def guide_parameters(trainer: Trainer) -> set[nn.Parameter]:
    """The GIST losses hold a second model, which requires gradients but runs under `no_grad`."""
    if not has_loss_module(trainer):
        return set()
    guides = (module for name, module in _loss(trainer).named_modules() if name.rpartition(".")[2] == "guide")
    return {param for guide in guides for param in guide.parameters()}


def _loss(trainer: Any) -> nn.Module:
    """With a loss for each dataset, their names are those of the submodules."""
    if isinstance(trainer.loss, nn.Module):
        return trainer.loss
    losses = nn.Module()
    members(losses)[1].update(trainer.loss)  # `ModuleDict` would refuse a dataset called "train".
    return losses


def _without(module: nn.Module, left_out: Container[nn.Parameter]) -> nn.Module | None:
    """The module without those parameters, or None if it has no others."""
    is_left_out = {param in left_out for param in module.parameters()}
    if False not in is_left_out:
        return None
    if True not in is_left_out:
        return module
    rest = shallow_copy(module)
    params, children = members(rest)
    params.update({name: None for name, param in params.items() if param in left_out})
    children.update(
        {name: _without(child, left_out) for name, child in children.items() if child is not None}
    )
    return rest


class LossWeights(TrainerCallback):
    """Does for the loss's weights what the Trainer does for the model's."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._weights = nn.Module()
        self._resumes_without = False

    def attach(self) -> None:
        trainer = self._trainer
        vars(trainer).update(
            save_model=self._saving(trainer.save_model),
            _load_from_checkpoint=self._loading(trainer._load_from_checkpoint),
        )
        trainer.add_callback(self)

    def join(self, model: nn.Module) -> nn.Module:
        """The model to build the optimizer for, with the loss's weights under the name `loss`."""
        weights = None if self._resumes_without else self._find()
        self._weights, self._resumes_without = nn.Module() if weights is None else weights, False
        return model if weights is None else with_member(model, "loss", weights)

    def _find(self) -> nn.Module | None:
        trainer = self._trainer
        return _without(_loss(trainer), {*trainer.model.parameters(), *guide_parameters(trainer)})

    def _saving(self, save_model: Callable[..., None]) -> Callable[..., None]:
        """Only into checkpoints: the finished model has no use for them."""

        @functools.wraps(save_model)
        def wrapper(output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
            save_model(output_dir, *args, **kwargs)
            folder, state = Path(output_dir or ""), self._weights.state_dict()
            if state and folder.name.startswith(PREFIX_CHECKPOINT_DIR) and self._trainer.args.should_save:
                torch.save(state, folder / _FILE)

        return wrapper

    def _loading(self, load_model: Callable[..., None]) -> Callable[..., None]:
        """The Trainer loads the model before it makes the optimizer, and again for `load_best_model_at_end`."""

        @functools.wraps(load_model)
        def wrapper(folder: str, *args: Any, **kwargs: Any) -> None:
            load_model(folder, *args, **kwargs)
            if (weights := self._find()) is None:
                return
            if Path(folder, _FILE).is_file():
                weights.load_state_dict(
                    torch.load(Path(folder, _FILE), map_location="cpu", weights_only=True)
                )
            elif self._trainer.optimizer is None and Path(folder, OPTIMIZER_NAME).is_file():
                # That optimizer did not hold them, and only one with the same parameters can take its state.
                self._resumes_without = True
                warn(
                    f"{folder} was saved without the weights that the loss owns, so they do not train in the "
                    "resumed run. To train them, load the model from that folder and start a new run."
                )

        return wrapper

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._weights.zero_grad()
        if self._trainer.args.world_size > 1:
            for param in self._weights.parameters():
                dist.broadcast(param.detach(), src=0)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Average the gradients. With several datasets, a rank may not have used each loss in this step."""
        ranks = self._trainer.args.world_size
        params = [param for param in self._weights.parameters() if param.requires_grad]
        if ranks == 1 or not params:
            return
        uses = torch.tensor([int(param.grad is not None) for param in params], device=params[0].device)
        dist.all_reduce(uses)
        for param, is_used in zip(params, uses.tolist(), strict=True):
            if is_used:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad / ranks
                dist.all_reduce(param.grad)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._weights.zero_grad()
