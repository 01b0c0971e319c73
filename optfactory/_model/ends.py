"""The roles that only a layer's place in the model settles: its heads and its input embeddings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from optfactory._model.flow import Site
from optfactory._model.parts import Members
from optfactory._model.roles import RoleGuess, infer_roles, possibly, surely
from optfactory._model.tree import Shape, Slot, Tree
from optfactory._model.words import name_has

_MAX_COLOURS = 4


def find_ends(tree: Tree, sites: list[Site]) -> dict[Site, RoleGuess]:
    """The sites that are, or may be, ends of the model."""
    projections = {site: weight for site in sites if (weight := _weight(site))}
    ends = dict(_outputs(sites, projections))
    if isinstance(tree.root.module, Members):
        # A head ends a model of its own, unless a later member takes its width in.
        for site in heads_of_members(sites):
            later = (projections.get(other) for other in sites[sites.index(site) + 1 :])
            if not any(weight and weight.shape[1:2] == projections[site].shape[:1] for weight in later):
                ends[site] = surely("head")
    ends |= {site: surely("embedding") for site in projections if _embeds_patches(site)}
    ends |= {site: surely("embedding") for site in sites if _is_token(site)}
    return ends | dict.fromkeys(_declared_heads(tree, sites, projections), surely("head"))


def sites_by_member(sites: list[Site]) -> dict[str, list[Site]]:
    """The sites inside each of the model's own children."""
    members = defaultdict(list)
    for site in sites:
        if "." in site.path:
            members[site.path.partition(".")[0]].append(site)
    return members


def heads_of_members(sites: list[Site]) -> Iterator[Site]:
    """The linear layers that would be heads if each of the model's own children were a model."""
    for own in sites_by_member(sites).values():
        projections = {site: weight for site in own if (weight := _weight(site))}
        for site, guess in _outputs(own, projections):
            if guess.roles and len(projections[site].shape) == 2:
                yield site


def _weight(site: Site) -> Slot | None:
    """The weight of the projection at this site, if that is what it is."""
    layer = site.part.base
    if site.slot or layer.children:
        return None
    matrices = [slot for slot in layer.slots if "matrix" in infer_roles(layer, slot).roles]
    return matrices[0] if len(matrices) == 1 and name_has(matrices[0].name, "weight") else None


def _is_table(site: Site) -> bool:
    if site.slot:
        return "embedding" in infer_roles(site.part, site.slot).roles
    layer = site.part.base
    return any("embedding" in infer_roles(layer, slot).roles for slot in layer.slots)


def _embeds_patches(site: Site) -> bool:
    """A layer that says so, or a convolution that cuts an image into tiles."""
    if any(name_has(name, "patch") and name_has(name, "embedding") for name in site.path.split(".")):
        return True
    conv = site.part.base.module
    if not isinstance(conv, nn.Conv2d | nn.Conv3d):
        return False
    return conv.in_channels <= _MAX_COLOURS and conv.kernel_size == conv.stride and max(conv.stride) > 1


def _is_token(site: Site) -> bool:
    """A bare parameter shaped like a batch of one sequence, which gets added or joined to the input."""
    slot = site.slot
    if not slot or len(slot.shape) < 3 or slot.shape[0] != 1 or slot.shape[-1] == 1:
        return False
    return infer_roles(site.part, slot).roles <= {"matrix"}


def _declared_heads(tree: Tree, sites: list[Site], projections: dict[Site, Slot]) -> Iterator[Site]:
    """The projections whose weight is an embedding's, or is what `get_output_embeddings` returns."""

    def params(site: Site) -> set[int]:
        return set(map(id, tree.params[site.span]))

    weights = {param for site in sites if _is_table(site) for param in params(site)}
    # Most models have no such method, and some have one that only raises.
    with suppress(Exception):
        weights.add(id(tree.root.module.get_output_embeddings().weight))  # type: ignore[operator]
    return (site for site in projections if weights & params(site))


def _outputs(sites: list[Site], projections: dict[Site, Slot]) -> Iterator[tuple[Site, RoleGuess]]:
    """Going upstream from the model's end, the projections whose width no later layer takes in."""
    poolers = _attention_poolers(sites)
    taken: set[int] = set()
    is_last, is_downstream = True, True
    for site in reversed(sites):
        weight = projections.get(site)
        if weight:
            if weight.shape[0] not in taken and not site.path.startswith(poolers):
                yield site, _judge_output(site.path, weight.shape, is_last, is_downstream)
            taken.update(weight.shape[1:2])
        is_last &= site.slot is not None
        is_downstream &= site.slot is not None or site.part.is_layer


def _judge_output(path: str, shape: Shape, is_last: bool, is_downstream: bool) -> RoleGuess:
    """`is_last` says that no layer comes after it, and `is_downstream` that no block does."""
    keeps_width = shape[:1] == shape[1:2]
    if not path or (keeps_width and not is_last):
        return RoleGuess()
    own_name = path.rpartition(".")[2]
    if name_has(own_name, "head"):
        return surely("head")
    if (
        name_has(own_name, "residual") and not is_last
    ):  # It weighs the residual stream on its way to the head.
        return RoleGuess()
    if is_downstream and name_has(path, "output"):
        return surely("head")
    if not is_downstream or name_has(path, "features"):
        return RoleGuess()
    if is_last and not keeps_width:
        return surely("head")
    return possibly("head") if len(shape) == 2 else RoleGuess()


def _attention_poolers(sites: list[Site]) -> tuple[str, ...]:
    """The prefixes of submodules that are called a head but pool by attention, and so only give features."""
    prefixes = set()
    for site in sites:
        names = site.path.split(".")
        for depth in range(1, len(names)):
            if name_has(names[depth - 1], "head") and name_has(names[depth], "attention"):
                prefixes.add(".".join(names[:depth]) + ".")
    return tuple(prefixes)
