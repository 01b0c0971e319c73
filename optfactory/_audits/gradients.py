"""Notice gradients where the plan has none, and none where it has some."""

from __future__ import annotations

from collections.abc import Iterator, Set

from optfactory._audits.audit import Audit, Finding, View
from optfactory._explain.folding import fold
from optfactory._problems import some
from optfactory._runtime.ranks import is_flat_shard
from optfactory.optim._groups import entries

# LayerDrop and a mix of tasks leave a layer out now and then, but not for so many steps in a row.
_PATIENCE = 90


class GradientAudit(Audit):
    interval = 25

    def __init__(self) -> None:
        self._unreached: dict[str, list[str]] = {}
        """The layers that have had no gradient in this stage, with the parameters that should have."""
        self._reached: set[str] = set()
        """The parameters that have had a gradient in this step."""

    def is_due(self, age: int) -> bool:
        return super().is_due(age) or bool(self._unreached)

    def look(self, view: View) -> Iterator[Finding]:
        self._reached = set()
        if view.age == 0:
            held = {name for name, p, _ in entries(view.optimizer) if not is_flat_shard(p) or p.numel()}
            held -= _frozen(view)
            trained = {
                path: [name for name in names if name in held] for path, names in view.setup.layers.items()
            }
            self._unreached = {path: names for path, names in trained.items() if names}
        return iter(())

    def look_at_gradients(self, view: View) -> None:
        self._reached.update(
            name
            for name, param, _ in entries(view.optimizer)
            if param.requires_grad and param.grad is not None
        )

    def look_after_step(self, view: View) -> Iterator[Finding]:
        if super().is_due(view.age):
            yield from self._check_frozen(view)
        yield from self._check_layers(view)

    def _check_frozen(self, view: View) -> Iterator[Finding]:
        found = self._reached & _frozen(view)
        if thawed := [name for name, _, _ in entries(view.optimizer) if name in found]:
            yield Finding(
                "thawed",
                f"These parameters are frozen in the plan, but are training: {some(thawed)}. Other code has set "
                "requires_grad on them, as PEFT's set_adapter and disable_adapter and Lightning's finetuning "
                "callbacks do. To hold them whatever their flags say, set drop_frozen: true. To unfreeze them on "
                "purpose, use stages or enable_grad.",
            )

    def _check_layers(self, view: View) -> Iterator[Finding]:
        held = {name for name, _, _ in entries(view.optimizer)} if self._unreached else set()
        self._unreached = {
            path: names
            for path, names in self._unreached.items()
            if held.issuperset(names) and self._reached.isdisjoint(names)
        }
        if self._unreached and view.age >= _PATIENCE:
            paths, self._unreached = [path for path, _ in fold((path, 0) for path in self._unreached)], {}
            # With no gradient at all, something else applies them, such as an optimizer inside the backward pass.
            if self._reached:
                yield Finding(
                    "unreached",
                    f"The plan trains {some(paths)}, but no gradient has reached them in {_PATIENCE} steps. Behind a "
                    "frozen input, reentrant activation checkpointing cuts them off: pass use_reentrant=False, or "
                    "call model.enable_input_require_grads(). If they are unused or were frozen after the build, "
                    "list them under frozen_modules.",
                )


def _frozen(view: View) -> Set[str]:
    timeline = view.setup.timeline
    return timeline.never_trained | timeline.at(view.progress, view.setup.length).frozen
