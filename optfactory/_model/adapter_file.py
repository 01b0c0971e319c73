"""Which of a PEFT model's parameters `save_pretrained` writes to the adapter's file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from optfactory._model.tree import Tree

# PEFT knows an adapted embedding or head by these names only, so not GPT-2's `wte`.
_EMBEDDING_NAMES = ("embed_tokens", "lm_head")


class AdapterFile(NamedTuple):
    """Parameters by their index in the inventory."""

    left_out: frozenset[int] = frozenset()
    embeddings: frozenset[int] = frozenset()
    """What `save_embedding_layers=True` puts in the file."""


def adapter_file(tree: Tree, model: nn.Module, indices: Mapping[int, int]) -> AdapterFile:
    """`indices` gives each parameter's index by its `id`."""
    if not any(_peft_configs(part.module) for part in tree.parts):
        return AdapterFile()
    inside: set[int] = set()
    saved: set[int] = set()
    embeddings: set[int] = set()
    for module in model.modules():
        configs = _peft_configs(module)
        named = list(module.named_parameters(remove_duplicate=False)) if configs else []
        # A tuner and the base model inside it show the same adapters, which need only one look.
        if inside.issuperset(id(param) for _, param in named):
            continue
        inside.update(id(param) for _, param in named)
        saved.update(id(param) for name, param in named if _is_saved(name.split("."), configs))
        for config in configs.values():
            own = {id(param) for layer in _embedding_layers(module, config) for param in layer.parameters()}
            embeddings |= own
            if own and _saves_embeddings(module, config):
                saved |= own
    return AdapterFile(
        *(frozenset(indices[key] for key in keys if key in indices) for keys in (inside - saved, embeddings))
    )


def _peft_configs(module: nn.Module) -> Mapping[str, Any]:
    """By the adapter's name. `PeftModel`, its tuner and a transformers model with adapters each have them."""
    configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
    return configs if isinstance(configs, Mapping) else {}


def _is_saved(segments: list[str], configs: Mapping[str, Any]) -> bool:
    """PEFT keeps each adapter's weights, and its copies of `modules_to_save`, under the adapter's name."""
    if not configs.keys().isdisjoint(segments):
        return True
    biases = {str(getattr(config, "bias", "none")) for config in configs.values()}
    return "bias" in segments[-1] and (
        "all" in biases or ("base_layer" in segments and any(b.endswith("_only") for b in biases))
    )


def _embedding_layers(model: nn.Module, config: Any) -> Iterator[nn.Module]:
    """The token embedding and the head. Once the config targets either, PEFT saves only those that it adapts."""
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layer = getattr(model, getter)()
        except Exception:  # Most models have no such method, and some have one that only raises.
            continue
        if _targets_embeddings(model, config):
            layer = getattr(layer, "base_layer", None)
        if isinstance(layer, nn.Module):
            yield layer


def _saves_embeddings(model: nn.Module, config: Any) -> bool:
    """What PEFT makes of its default, `save_embedding_layers="auto"`."""
    trains_tokens = (
        getattr(config, "trainable_token_indices", None) is not None
        or getattr(config, "peft_type", None) == "TRAINABLE_TOKENS"
    )
    return (_targets_embeddings(model, config) and not trains_tokens) or _is_resized(model, config)


def _targets_embeddings(model: nn.Module, config: Any) -> bool:
    targets = getattr(config, "target_modules", None) or ()
    if isinstance(targets, str):  # A regex, whose matches have been adapted.
        targets = [path.rpartition(".")[2] for path, m in model.named_modules() if hasattr(m, "base_layer")]
    return any(name in targets for name in _EMBEDDING_NAMES)


def _is_resized(model: nn.Module, config: Any) -> bool:
    """Whether `vocab_size` differs from that in the base model's stored config. Nothing is downloaded."""
    current: Any = getattr(model, "config", None)
    source = getattr(config, "base_model_name_or_path", None)
    if not source or not getattr(current, "vocab_size", None):
        return False
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "y", "yes", "t", "true", "on")
    # Offline, PEFT reads no config from the hub's cache, and takes the vocabulary to be unchanged.
    if not os.path.exists(os.path.join(source, "config.json")) and (is_offline or os.path.isdir(source)):
        return False
    try:
        stored = type(current).from_pretrained(source, local_files_only=True)
        return bool(stored.vocab_size != current.vocab_size)
    except Exception:  # transformers and the hub raise many kinds of error for a config that cannot be read.
        return False
