"""What single modules do beside their parameters: running statistics, and PEFT's choice of what to save."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from optfactory._model.info import MovingNorm, ParamInfo
from optfactory._model.tree import Tree
from optfactory._torch_private import NormWithStatistics


def moving_norms(
    tree: Tree, model: nn.Module, infos: Sequence[ParamInfo], indices: Mapping[int, int]
) -> Iterator[MovingNorm]:
    """`indices` gives each parameter's index by its `id`."""
    if not any(isinstance(part.module, NormWithStatistics) for part in tree.parts):
        return
    for module in model.modules():
        if (
            not isinstance(module, NormWithStatistics)
            or not module.track_running_stats
            or module.momentum == 0
        ):
            continue
        own = tuple(indices[id(param)] for param in module.parameters() if id(param) in indices)
        # A norm in eval mode inside a model in training mode has been put there on purpose.
        if own and (module.training or not model.training):
            yield MovingNorm(infos[own[0]].name.rpartition(".")[0], type(module).__name__, own)


def outside_adapters(
    tree: Tree, model: nn.Module, infos: Sequence[ParamInfo], indices: Mapping[int, int]
) -> set[int]:
    if not any(_peft_configs(part.module) for part in tree.parts):
        return set()
    inside: set[int] = set()
    saved: set[int] = set()
    for module in model.modules():
        if configs := _peft_configs(module):
            for name, param in module.named_parameters(remove_duplicate=False):
                if (at := indices.get(id(param))) is not None:
                    inside.add(at)
                    saved.update([at] if _is_saved(name.split("."), infos[at], configs) else [])
    return inside - saved


def _peft_configs(module: nn.Module) -> Mapping[str, Any]:
    """By the adapter's name. `PeftModel`, its tuner and a transformers model with adapters each have them."""
    configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
    return configs if isinstance(configs, Mapping) else {}


def _is_saved(segments: list[str], info: ParamInfo, configs: Mapping[str, Any]) -> bool:
    """PEFT keeps each adapter's weights, and its copies of `modules_to_save`, under the adapter's name."""
    if not configs.keys().isdisjoint(segments):
        return True
    is_adapted = "base_layer" in segments
    if is_adapted and not info.roles.isdisjoint({"embedding", "head"}):
        return True
    biases = {str(getattr(config, "bias", "none")) for config in configs.values()}
    return "bias" in segments[-1] and (
        "all" in biases or (is_adapted and any(b.endswith("_only") for b in biases))
    )
