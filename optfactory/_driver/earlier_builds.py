"""Remember which `requires_grad` flags a build set, so that the next one can tell them from the model's own.

The notes are kept under the module that owns each parameter, and go when it does. They cannot be kept on the
parameter, which would pickle them, nor under a weak reference to it, which `torch.utils.swap_tensors` refuses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from optfactory._model.info import Inventory
from optfactory._plan.decisions import Decisions
from optfactory._plan.freezing import SET_BY_EARLIER_BUILD
from optfactory._spec.spec import Spec
from optfactory._torch_private import members

Params = Mapping[int, nn.Parameter]
"""Those of the model that the optimizer owns, by their index in the inventory."""


@dataclass(frozen=True, eq=False)
class _Build:
    freezing: str
    """The config's freezing keys, and those of its stages, in words."""


class _Note(NamedTuple):
    """The values of one parameter's `requires_grad` around a build."""

    build: _Build
    own: bool
    """Before any build changed it."""
    found: bool
    """What this build planned from."""
    left: bool | None
    """None if it says nothing without the optimizer: the stages switch it, or it is set for some rows only."""
    written: bool
    """What the build or a stage has set last. Any other value is the user's."""


_notes = WeakIdKeyDictionary()  # For each module, the notes by the names of its own parameters.


def with_earlier_builds(inventory: Inventory, model: nn.Module, params: Params, spec: Spec) -> Inventory:
    """`inventory`, with a mark on the flags that an earlier build has set. The model is only read.

    A config that freezes just as the last one did starts from the same flags. Otherwise what the last run's
    stage had frozen would never train, and a table that it had unfrozen for some rows would train in full.
    """
    if not (notes := _notes_in_force(model, params)):
        return inventory
    infos, freezing = list(inventory.params), _freezing_in_words(spec)
    for at, note in notes.items():
        if note.left is None and note.build.freezing == freezing:
            infos[at] = infos[at]._replace(requires_grad=note.found)
    marked = frozenset(
        at for at, note in notes.items() if infos[at].requires_grad != note.own and note.left != note.own
    )
    return replace(inventory, params=tuple(infos), marks={**inventory.marks, SET_BY_EARLIER_BUILD: marked})


def note_build(decisions: Decisions, model: nn.Module, params: Params) -> None:
    """To be called once the build has succeeded and set the flags."""
    build, timeline = _Build(_freezing_in_words(decisions.spec)), decisions.timeline
    marked = decisions.inventory.marks.get(SET_BY_EARLIER_BUILD, frozenset())
    with_rows = {at for stage in decisions.stages for at in stage.rows}
    notes = {}
    for at, param in params.items():
        info = decisions.inventory.params[at]
        is_passing = info.name in timeline.sometimes_frozen or (at in with_rows and not info.requires_grad)
        own = not info.requires_grad if at in marked else info.requires_grad
        notes[at] = _Note(
            build, own, info.requires_grad, None if is_passing else param.requires_grad, param.requires_grad
        )
    if all(note.left == note.own for note in notes.values()):
        forget_builds(model, params)
        return
    for module, name, at in _slots(model, params):
        _notes.setdefault(module, {})[name] = notes[at]


def note_switched(model: nn.Module, params: Iterable[nn.Parameter]) -> None:
    """To be called once a stage has set the flags of these parameters."""
    switched = dict(enumerate(params))
    for module, name, at in _slots(model, switched):
        if note := _notes.get(module, {}).get(name):
            _notes[module][name] = note._replace(written=switched[at].requires_grad)


def forget_builds(model: nn.Module, params: Params) -> None:
    """The flags that these parameters have now are the user's choice."""
    for module, name, _ in _slots(model, params):
        _notes.get(module, {}).pop(name, None)


def _notes_in_force(model: nn.Module, params: Params) -> dict[int, _Note]:
    by_build: dict[_Build, dict[int, _Note]] = defaultdict(dict)
    for module, name, at in _slots(model, params):
        if note := _notes.get(module, {}).get(name):
            by_build[note.build][at] = note
    in_force: dict[int, _Note] = {}
    for notes in by_build.values():
        for flag in (True, False):
            if not _was_set_throughout(flag, notes, params):
                in_force |= {
                    at: note for at, note in notes.items() if params[at].requires_grad == flag == note.written
                }
    return in_force


def _was_set_throughout(flag: bool, notes: Mapping[int, _Note], params: Params) -> bool:
    """Whether other code has since set `requires_grad` to `flag` across the model, as `get_peft_model` does.

    That leaves no trace on a parameter that had this flag already, so it is told from those that had not.
    """
    others = [params[at].requires_grad for at, note in notes.items() if note.left == (not flag)]
    if others:
        return 2 * others.count(flag) >= len(others)
    # The stages may switch all that trains, but none of them freezes everything.
    switched = [params[at].requires_grad for at, note in notes.items() if note.left is None]
    return not flag and bool(switched) and not any(switched)


def _slots(model: nn.Module, params: Params) -> Iterator[tuple[nn.Module, str, int]]:
    """Each module that owns one of `params`, with that one's name in it and its index."""
    indices = {id(param): at for at, param in params.items()}
    for module in model.modules():
        for name, param in members(module)[0].items():
            if id(param) in indices:
                yield module, name, indices[id(param)]


def _freezing_in_words(spec: Spec) -> str:
    keys = [spec.freezing, *(stage.freezing for stage in spec.stages)]
    selectors = [(k.enable_grad, k.train_only, k.disable_grad, k.frozen_modules) for k in keys]
    return str([[list(map(str, items)) for items in four] for four in selectors])
