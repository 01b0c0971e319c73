"""What modules show beside their parameters: running statistics, and the gaps of a pipeline part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from optfactory._model.info import TrackingNorm
from optfactory._model.tree import Tree
from optfactory._model.wrappers import clean_name
from optfactory._problems import some
from optfactory._torch_private import NormWithStatistics, members


def norms_with_statistics(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        (path, m)
        for path, m in model.named_modules()
        if isinstance(m, NormWithStatistics) and m.track_running_stats
    ]


def tracking_norms(tree: Tree, model: nn.Module, indices: Mapping[int, int]) -> Iterator[TrackingNorm]:
    """`indices` gives each parameter's index by its `id`."""
    modules = (child for part in tree.parts for child in (part.module, *part.module.children()))
    if not any(isinstance(module, NormWithStatistics) for module in modules):
        return
    for path, norm in norms_with_statistics(model):
        own = tuple(indices[id(param)] for param in deciding_parameters(model, path) if id(param) in indices)
        # A norm in eval mode inside a model in training mode has been put there on purpose.
        will_move = getattr(norm, "momentum", None) != 0 and (norm.training or not model.training)
        if own:
            yield TrackingNorm(clean_name(path), type(norm).__name__, own, will_move)


def deciding_parameters(model: nn.Module, path: str) -> list[nn.Parameter]:
    """Those whose flags tell whether the module at `path` is frozen: its own, or its nearest ancestor's."""
    params = list(model.get_submodule(path).parameters())
    return params if params or not path else deciding_parameters(model, path.rpartition(".")[0])


def gaps(tree: Tree, stacks: Mapping[str, range]) -> Iterator[str]:
    """What a pipeline split leaves behind: missing blocks, or layers set to None beside too few blocks."""
    for path, numbers in stacks.items():
        above = [tree.root]
        for name in filter(None, path.split(".")):
            above.append(next(child.part for child in above[-1].children if child.name == name))
        part = above.pop()
        if isinstance(part.module, nn.Sequential):
            continue
        present = {child.name for child in part.children}
        missing = [str(number) for number in numbers if str(number) not in present]
        emptied = [
            name for holder in above for name, inner in members(holder.module)[1].items() if inner is None
        ]
        # A list of branches has holes too, among plain layers or chains of them.
        are_blocks = not any(c.part.is_layer or type(c.part.module) is nn.Sequential for c in part.children)
        stated = getattr(getattr(above[-1].module, "config", None), "num_hidden_layers", 0) if above else 0
        is_cut = len(stacks) == 1 and isinstance(stated, int) and len(present) < stated
        if missing and are_blocks:
            yield f"{path or 'it'} lacks the blocks {some(missing)}"
        elif emptied and (is_cut or isinstance(part.module, nn.ModuleDict)):
            yield f"{some(emptied)} have been set to None"
