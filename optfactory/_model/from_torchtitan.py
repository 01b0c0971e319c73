"""torchtitan's models, which are built from config objects. Its releases 0.3 and 0.4 make those differently."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from optfactory._problems import Place, did_you_mean, nearest, quoted, some


def model_config(family: str, flavor: str, settings: Mapping[str, Any], place: Place) -> Any:
    """`settings` are the keywords of the family's own function, such as `attn_backend`."""
    models = importlib.import_module("torchtitan.models")
    if family not in (
        families := [each.name for each in pkgutil.iter_modules(models.__path__) if each.ispkg]
    ):
        raise place.error(
            f"torchtitan has no model {quoted(family)}.", did_you_mean(nearest(family, families))
        )
    module = importlib.import_module(f"torchtitan.models.{family}")
    if flavor not in (flavors := flavors_of(module)):
        raise place.error(
            f"{family} has no flavor {quoted(flavor)}.", f"It has {some(flavors, 20) or 'none'}."
        )
    if hasattr(module, "model_registry"):
        return module.model_registry(flavor, **settings)
    one_rank = importlib.import_module("torchtitan.config.parallelism").ParallelismConfig()
    return module.build_model_config(flavor, parallelism=one_rank, **settings)


def flavors_of(family: ModuleType) -> list[str]:
    tables = (table for name, table in vars(family).items() if name.endswith(("_configs", "_FLAVORS")))
    return [flavor for table in tables if isinstance(table, dict) for flavor in table]


def is_config(thing: object) -> bool:
    return not isinstance(thing, nn.Module) and any(
        cls.__module__.startswith("torchtitan.") for cls in type(thing).__mro__
    )


def build_on_meta(config: Any) -> Any:
    """From the config of a model, or of a whole run."""
    for name in ("model_spec", "model"):
        config = getattr(config, name, config)
    with torch.device("meta"):
        return config.build()
