"""Where a model's backbone ends, and so which layers a task has put on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, dropwhile

from torch import nn

from optfactory._model.flow import Site
from optfactory._model.stacks import join
from optfactory._model.tree import Part
from optfactory._model.words import name_has

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_task_head(
    root: Part, sites: Sequence[Site], blocks: Set[Site], outputs: Set[Site], path: str = ""
) -> set[Site]:
    """The sites that follow the backbone, embeddings among them.

    `sites` are those under the module at `path`, upstream ones first. `blocks` are those that are or lie in
    numbered blocks, and `outputs` the output layers.
    """
    modules = dict(_modules(root, sites, path))
    spans = _spans(sites, path)
    # transformers' task classes state which of their children is the backbone. The class is asked, since
    # PEFT's wrappers hand on the attributes of the model that they wrap.
    stated = {
        owner: join(owner, name)
        for owner, part in modules.items()
        if isinstance(name := getattr(type(part.module), "base_model_prefix", None), str)
        if name and join(owner, name) in spans
    }
    found: set[int] = set()
    backbones: set[int] = set()
    for owner, backbone in stated.items():
        if not backbones.issuperset(spans[owner]) and not found.issuperset(spans[owner]):
            before = range(spans[owner].start, spans[backbone].start)
            # A tower that feeds the backbone is no head, and neither is its projector.
            has_tower = any(sites[at] in blocks and not sites[at].part.is_layer for at in before)
            found.update(() if has_tower else before, range(spans[backbone].stop, spans[owner].stop))
            backbones.update(spans[backbone])
    in_blocks, ends = ({at for at, site in enumerate(sites) if site in kind} for kind in (blocks, outputs))
    reading = _Reading(sites, modules, spans, in_blocks, ends, path)
    if found or not backbones:
        found |= reading.task_head() - backbones
    else:  # The model keeps its heads inside the backbone, or its user has added them around it.
        found = reading.heads() | (reading.task_head() - backbones)
    return {sites[at] for at in found}


class _Reading:
    """Finds the task head of a model that does not state its backbone. Sites go by their positions."""

    def __init__(
        self,
        sites: Sequence[Site],
        modules: dict[str, Part],
        spans: dict[str, range],
        blocks: set[int],
        outputs: set[int],
        path: str,
    ) -> None:
        self._sites, self._modules, self._outputs = sites, modules, outputs
        self._spans = {inner: span for inner, span in spans.items() if inner != path}
        self._blocks, self._first_block = blocks, min(blocks, default=len(sites))

    def heads(self) -> set[int]:
        """The output layers, and all of the modules that are heads as a whole."""
        return self._outputs.union(*(self._spans[path] for path in self._spans if self._is_head(path)))

    def task_head(self) -> set[int]:
        heads = self.heads()
        body = [at for at in range(len(self._sites)) if at not in heads]
        if not body:
            return heads
        tower = self._tower(body)
        if tower and self._is_whole_backbone(tower):
            return heads | set(range(self._spans[tower].stop, len(self._sites)))
        if not self._outputs:
            return set()
        # The backbone's layers stand beside the head's. Its last convolutions, and the norm or pooler after
        # them, are its own: the head starts with a linear layer.
        last_output = max(self._outputs)
        ends = [self._spans[tower].stop] if tower else []
        ends += [at + 1 for at in body if at < last_output and _extracts_features(self._sites[at])]
        between = range(max(ends, default=len(self._sites)), last_output)
        return heads | set(dropwhile(lambda at: at not in heads and not _is_linear(self._sites[at]), between))

    def _is_head(self, path: str) -> bool:
        """Whether a module is a head as a whole: by its name, or as a few layers that end in an output."""
        span, name = self._spans[path], path.rpartition(".")[2]
        if not span.start or self._sites[span.start].path == path or not self._outputs:
            return False
        if name_has(name, "auxiliary"):
            return True
        if self._outputs.isdisjoint(span):
            return False
        has_blocks = any(at in self._blocks and self._is_in_composite_block(at) for at in span)
        return name_has(name, "task") or (self._first_block < span.start and not has_blocks)

    def _is_in_composite_block(self, at: int) -> bool:
        """A numbered layer of a `Sequential` counts as a block too, but is a site of its own."""
        site = self._sites[at]
        return not site.part.is_layer or not site.path.rpartition(".")[2].isdecimal()

    def _tower(self, body: list[int]) -> str | None:
        """The module called the backbone, or else the outermost around the last block that has no output layer."""
        free = [path for path, span in self._spans.items() if self._outputs.isdisjoint(span)]
        first = next((path for path in free if not self._spans[path].start), "")
        if self._outputs and name_has(first.rpartition(".")[2], "backbone"):
            return first
        if (last := max(self._blocks.intersection(body), default=None)) is not None:
            return next((path for path in free if last in self._spans[path]), None)
        # Without blocks, a first module is more than a stem if it holds most of the layers.
        return (
            first if first in self._modules and first and 2 * len(self._spans[first]) >= len(body) else None
        )

    def _is_whole_backbone(self, path: str) -> bool:
        """Whether a module takes the model's input and is a model in itself, as a mere list of layers is not."""
        if self._spans[path].start:
            return False
        is_model = path in self._modules and not isinstance(self._modules[path].module, _CONTAINERS)
        return is_model or name_has(path.rpartition(".")[2], "backbone")


def _spans(sites: Sequence[Site], path: str) -> dict[str, range]:
    """The positions of the sites under each module from `path` down, outer modules first."""
    spans = {path: range(len(sites))}
    for at, site in enumerate(sites):
        for prefix in accumulate(site.path.split("."), join):
            if len(prefix) > len(path):
                spans[prefix] = range(spans[prefix].start if prefix in spans else at, at + 1)
    return spans


def _modules(root: Part, sites: Sequence[Site], path: str) -> Iterator[tuple[str, Part]]:
    """The modules that hold the sites, with their paths, outer ones first."""
    leaves = {site.path for site in sites}

    def visit(part: Part, own: str) -> Iterator[tuple[str, Part]]:
        if own not in leaves:
            yield own, part
            for child in part.children:
                yield from visit(child.part, join(own, child.name))

    return visit(root, path)


def _is_linear(site: Site) -> bool:
    has_matrix = any(len(slot.shape) == 2 for slot in site.part.base.slots)
    return has_matrix and not site.slot and not name_has(site.path, "pooler")


def _extracts_features(site: Site) -> bool:
    """Whether a site is a convolution or a recurrent layer, or belongs to attention."""
    layer = site.part.base
    return not site.slot and (
        isinstance(layer.module, nn.RNNBase)
        or name_has(site.path, "attention")
        or any(len(slot.shape) > 2 for slot in layer.slots)
    )
