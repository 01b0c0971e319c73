"""Build the model that a command line names, without its weights where that can be done."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from optfactory._model import from_torchtitan
from optfactory._problems import ConfigError, Place, did_you_mean, nearest, quoted

_FACTORY = re.compile(r"(\w[\w.]*):(\w[\w.]*)")
_IN_TIMM = re.compile(r"timm[:/]([\w.]+)")
_IN_TORCHTITAN = re.compile(r"torchtitan:(\w+)(?:/([\w.-]*))?")
_PIPELINE_TASKS = {
    "textclassification": "sequenceclassification",
    "textgeneration": "causallm",
    "fillmask": "maskedlm",
}
_FORMS = (
    "A model is a Hugging Face name, a folder with a config.json, timm:NAME, torchtitan:MODEL/FLAVOR, or "
    "package.module:factory."
)


def load_model(
    reference: str,
    *,
    trust_remote_code: bool = False,
    task: str | None = None,
    settings: Mapping[str, Any] | None = None,
    adapter: str | Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build a Hugging Face, timm or torchtitan model from its config alone, or call `package.module:factory`.

    `settings` change the config, or are the factory's keywords. `adapter` is a PEFT config, or where to find one.
    The model is on the meta device, unless its factory needs real tensors. Code that comes with a Hugging
    Face model runs only with `trust_remote_code`. Every failure is a `ConfigError`.
    """
    place, settings = Place(f"model {quoted(reference)}"), settings or {}
    factory, in_timm = _FACTORY.fullmatch(reference), _IN_TIMM.fullmatch(reference)
    in_torchtitan = _IN_TORCHTITAN.fullmatch(reference)
    if task and (factory or in_torchtitan):
        raise place.error("a task or class can be chosen only for a transformers model.")
    if in_timm and not task and not Path(reference).exists():
        model = _from_timm(in_timm[1], settings, place)
    elif in_torchtitan:
        model = _from_torchtitan(in_torchtitan[1], in_torchtitan[2] or "", settings, place)
    elif factory:
        with _importing_from(Path.cwd()):
            model = _from_factory(factory[1], factory[2], settings, place)
    elif reference.startswith((".", "/", "~")) and not Path(reference).exists():
        raise place.error("there is no such folder.", _FORMS)
    else:
        model = _from_config(reference, trust_remote_code, task, settings, place)
    return model if adapter is None else _with_adapter(model, adapter)


def _from_timm(name: str, settings: Mapping[str, Any], place: Place) -> nn.Module:
    with _failing_as(place, "cannot import timm"):
        timm = importlib.import_module("timm")
    if not timm.is_model(name):
        raise place.error(
            f"timm has no model {quoted(name)}.", did_you_mean(nearest(name, timm.list_models()))
        )
    with _failing_as(place, "timm cannot build it"):
        model: nn.Module = _call_on_meta(partial(timm.create_model, name, **settings))
    return model


def _from_torchtitan(family: str, flavor: str, settings: Mapping[str, Any], place: Place) -> nn.Module:
    with _failing_as(place, "cannot import torchtitan"):
        importlib.import_module("torchtitan")
    with _failing_as(place, "torchtitan cannot build it"):
        config = from_torchtitan.model_config(family, flavor, settings, place)
        model: nn.Module = from_torchtitan.build_on_meta(config)
    return model


def _with_adapter(model: nn.Module, adapter: str | Mapping[str, Any]) -> nn.Module:
    place = Place("--adapter")
    with _failing_as(place, "cannot import peft"):
        peft = importlib.import_module("peft")
    with _failing_as(
        place, "cannot read it", "Give a folder or a name with an adapter_config.json, or a file like that."
    ):
        if isinstance(adapter, str):
            config = peft.PeftConfig.from_pretrained(adapter)
        else:
            config = peft.get_peft_config({"peft_type": "LORA", **adapter})
    config.inference_mode = False  # A saved adapter says True, and would come frozen.
    with _failing_as(place, "cannot add it to the model"):
        adapted: nn.Module = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    return adapted


def _from_factory(module: str, attribute: str, settings: Mapping[str, Any], place: Place) -> nn.Module:
    with _failing_as(place, f"cannot import {quoted(module)}"):
        found: Any = importlib.import_module(module)
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise place.error(
                f"there is no {quoted(name)} in {quoted(module)}.", did_you_mean(nearest(name, dir(found)))
            )
        found = getattr(found, name)
    with _failing_as(place, f"calling {attribute}() failed"):
        model = found if isinstance(found, nn.Module) else _call_on_meta(partial(found, **settings))
    if from_torchtitan.is_config(model):
        with _failing_as(place, "torchtitan cannot build it"):
            model = from_torchtitan.build_on_meta(model)
    if not isinstance(model, nn.Module):
        raise place.error(f"{attribute}() returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def _call_on_meta(factory: Any) -> Any:
    # A factory that loads weights or reads a tensor's value fails on the meta device, in any way it likes.
    with suppress(Exception), torch.device("meta"):
        return factory()
    return factory()


def _from_config(
    reference: str, trusted: bool, task: str | None, changes: Mapping[str, Any], place: Place
) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise place.error(
            "reading a Hugging Face model needs transformers.",
            "Install optfactory with its [hf] extra, or give package.module:factory.",
        ) from None
    with _failing_as(place, "cannot read its config", _FORMS):
        settings, _ = transformers.PretrainedConfig.get_config_dict(reference)
    if not settings:
        raise place.error("there is no config.json in it.", _FORMS)
    if (
        "auto_map" in settings
        and not trusted
        and settings.get("model_type") not in transformers.CONFIG_MAPPING
    ):
        raise place.error(
            "it is defined by code of its own, which was not run.",
            "If you have read that code and trust it, pass --trust-remote-code.",
        )
    with _failing_as(place, "cannot read its config"):
        config = transformers.AutoConfig.from_pretrained(reference, trust_remote_code=trusted)
    for key, value in changes.items():
        *path, last = key.split(".")
        owner = reduce(lambda inner, name: getattr(inner, name, None), path, config)
        if not hasattr(owner, last):
            raise place.error(
                f"its config has no {quoted(key)}.",
                did_you_mean(nearest(last, getattr(owner, "__dict__", ()))),
            )
        with _failing_as(place, f"its config refuses {key}"):
            setattr(owner, last, value)
    with _failing_as(place, "cannot build it from its config"), torch.device("meta"):
        model: nn.Module = _instantiate(transformers, config, trusted, task, place)
    return model


def _instantiate(transformers: ModuleType, config: Any, trusted: bool, task: str | None, place: Place) -> Any:
    """The class for `task`, or the one that the config's `architectures` names, or else the bare model."""
    # No attention kernel is ever called, so none that the config asks for has to be installed.
    options = {"dtype": config.dtype, "attn_implementation": "eager"}
    name = (
        _class_for(task, transformers, place)
        if task
        else config.architectures[0]
        if config.architectures
        else None
    )
    if name and name.startswith("Auto"):
        return getattr(transformers, name).from_config(config, trust_remote_code=trusted, **options)
    own_classes = getattr(config, "auto_map", {}) if trusted else {}
    auto = next((auto for auto, path in own_classes.items() if str(path).endswith(f".{name}")), None)
    if auto or not name:
        return getattr(transformers, auto or "AutoModel").from_config(
            config, trust_remote_code=trusted, **options
        )
    if not hasattr(transformers, name):
        raise place.error(
            f"transformers {transformers.__version__} has no class {quoted(name)}, which its config names.",
            did_you_mean(nearest(name, dir(transformers))[:1]),
        )
    return getattr(transformers, name)._from_config(config, **options)


def _class_for(task: str, transformers: ModuleType, place: Place) -> str:
    """`sequence-classification` is `AutoModelForSequenceClassification`. A class's name stands for itself."""
    tasks = {
        name.removeprefix("AutoModelFor").lower(): name
        for name in dir(transformers)
        if name.startswith("AutoModelFor")
    }
    key = re.sub("[-_ ]", "", task).lower()
    if found := tasks.get(_PIPELINE_TASKS.get(key, key)) or (task in dir(transformers) and task):
        return found
    hint = did_you_mean(tasks[near] for near in nearest(key, tasks)) or did_you_mean(
        nearest(task, dir(transformers))
    )
    raise place.error(f"transformers has no task or class {quoted(task)}.", hint)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """An installed command, unlike `python`, does not have the current directory on its path."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def _failing_as(place: Place, cause: str, *hints: str) -> Iterator[None]:
    """Turn whatever other people's code raises into a `ConfigError` that quotes its first sentence."""
    try:
        yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        sentence = re.split(r"\n|(?<=\.) ", str(error).strip())[0]
        raise place.error(f"{cause}: {type(error).__name__}: {sentence[:300]}", *hints) from error
