"""What `algorithms: {optfactory: {}}` in llm-foundry's YAML stands for, through an entry point.

llm-foundry has no hook for building the optimizer. But its script makes the algorithms first, and then looks
`build_optimizer` up among its globals. So this algorithm puts ours there, for that one call.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType
from typing import Any

from composer.core import Event, State
from composer.loggers import Logger
from llmfoundry import registry
from llmfoundry.data import StreamingTextDataset
from llmfoundry.utils import builders
from torch import nn
from torch.optim import Optimizer

from optfactory.integrations._adapter import Place, borrowed_names, callers, is_ours, list_optimizers, some
from optfactory.integrations.composer import StagedTraining, _build_without_length

_PLACE = Place("algorithms.optfactory")
_BUILDER = "build_optimizer"


class OptfactoryBuilder(StagedTraining):
    """Has llm-foundry build its `optimizer` block with optfactory."""

    def __init__(self, **options: Any) -> None:
        if options:
            raise _PLACE.error(
                f"it takes no settings, but has {some(options)}.",
                "Write `optfactory: {}`, and put them in the `optimizer` block.",
            )
        super().__init__()
        # Many users run a copy of the script, so it is known by what it imports and not by its name.
        scripts = [frame for frame in callers() if _imports_builder(frame.f_globals)]
        if scripts:
            outermost = [frame for frame in scripts if frame.f_globals is scripts[0].f_globals][-1]
            outermost.f_globals[_BUILDER] = _StandIn(outermost)

    def __repr__(self) -> str:
        return "OptfactoryBuilder()"

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        for optimizer in state.optimizers if event == Event.INIT else ():
            if not is_ours(optimizer):
                raise _PLACE.error(
                    f"the {type(optimizer).__name__} that Composer was given was not built by optfactory.",
                    "The script must make its algorithms first, and then call llm-foundry's build_optimizer, as "
                    "0.22 does. In any other script, use optfactory.integrations.composer.configure_optimizer.",
                )
        super().apply(event, state, logger)

    def _tokens_in_a_sample(self, state: State) -> int | None:
        """Text that was cut into tokens beforehand fills every sample. Padded samples hold a varying number."""
        dataset = getattr(state.dataloader, "dataset", None)
        if isinstance(dataset, StreamingTextDataset) and "tokens" in getattr(
            dataset.shards[0], "column_names", ()
        ):
            return int(dataset.max_seq_len)
        return None


class _StandIn:
    """Takes the place of llm-foundry's builder until it is called."""

    def __init__(self, script: FrameType) -> None:
        self._script = script

    def __call__(self, model: nn.Module, name: str, optimizer_config: Mapping[str, Any]) -> Optimizer:
        self._script.f_globals[_BUILDER] = builders.build_optimizer
        if self._script not in callers():  # That run failed early, and this one has not asked for us.
            return builders.build_optimizer(model, name, optimizer_config)  # type: ignore[no-any-return]
        return _build(model, name, optimizer_config)


def _build(model: nn.Module, name: str, optimizer_config: Mapping[str, Any]) -> Optimizer:
    """Names mean what they do in llm-foundry's registry, but its own classes give way to our equals of them."""
    ours = list_optimizers()
    theirs = {
        key: cls
        for key, cls in registry.optimizers.get_all().items()
        if key not in ours or not cls.__module__.startswith(("llmfoundry.optim.", "composer.optim."))
    }
    with borrowed_names(theirs):
        return _build_without_length(model, optimizer_config or {}, name)


def _imports_builder(names: Mapping[str, Any]) -> bool:
    found = names.get(_BUILDER)
    return names is not vars(builders) and (found is builders.build_optimizer or isinstance(found, _StandIn))
