"""What stands in for one model: a mapping of modules and loose parameters, or the parts that a pipeline rank holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from optfactory._problems import Place, quoted
from optfactory._torch_private import members

Model = nn.Module | Mapping[str, nn.Module | Tensor] | Sequence[nn.Module]


class Parts(nn.ModuleList):
    """Parts of one model. Each keeps the names that its parameters have in the whole."""


class Members(nn.Module):
    """Modules and loose parameters that were given by name. Each may be a model of its own."""


def as_module(model: Any, may_be_parts: bool = False) -> nn.Module:
    """The caller's modules are only referred to, and stay as they are."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, Mapping) and model and all(map(_is_member, model.values())):
        return _holder(model)
    if isinstance(model, list | tuple) and model and all(isinstance(part, nn.Module) for part in model):
        if may_be_parts:
            return Parts(model)
        raise TypeError(
            "Give several modules as a dict, by name. A list is for a pipeline's parts, with whole=."
        )
    raise TypeError(
        "The first argument is the model itself, a torch.nn.Module or a dict of modules and parameters, "
        f"not a {type(model).__name__}{' of other things' if isinstance(model, Mapping) else ''}."
    )


def _is_member(value: object) -> bool:
    return isinstance(value, nn.Module | nn.Parameter) or (
        isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    )


def _holder(named: Mapping[Any, Any]) -> nn.Module:
    holder = Members()
    params, modules = members(holder)  # `add_module` would refuse keys such as "train" and "type".
    for key, value in named.items():
        if not isinstance(key, str) or not key:
            raise Place("model").error(
                f"its keys become the start of names, and {quoted(repr(key))} is no name."
            )
        (modules if isinstance(value, nn.Module) else params)[key] = value
    holder.training = any(module.training for module in modules.values() if module is not None)
    return holder
