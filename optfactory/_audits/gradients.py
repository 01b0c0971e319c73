"""Notice gradients where the plan has none, and none where it has some."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import Tensor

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

    def is_due(self, age: int) -> bool:
        return super().is_due(age) or bool(self._unreached)

    def look(self, view: View) -> Iterator[Finding]:
        params = {name: p for name, p, _ in entries(view.optimizer) if not is_flat_shard(p) or p.numel()}
        frozen = (
            view.setup.timeline.never_trained
            | view.setup.timeline.at(view.progress, view.setup.length).frozen
        )
        if view.age == 0:
            trained = {
                path: [name for name in names if name in params and name not in frozen]
                for path, names in view.setup.layers.items()
            }
            self._unreached = {path: names for path, names in trained.items() if names}
        if super().is_due(view.age):
            yield from self._check_frozen({name: param for name, param in params.items() if name in frozen})
        yield from self._check_layers(params, view.age)

    def _check_frozen(self, frozen: Mapping[str, Tensor]) -> Iterator[Finding]:
        if thawed := [
            name for name, param in frozen.items() if param.requires_grad and param.grad is not None
        ]:
            yield Finding(
                "thawed",
                f"These parameters are frozen in the plan, but are training: {some(thawed)}. Other code has set "
                "requires_grad on them, as PEFT's set_adapter and disable_adapter and Lightning's finetuning "
                "callbacks do. To hold them whatever their flags say, set drop_frozen: true. To unfreeze them on "
                "purpose, use stages or enable_grad.",
            )

    def _check_layers(self, params: Mapping[str, Tensor], age: int) -> Iterator[Finding]:
        self._unreached = {
            path: names
            for path, names in self._unreached.items()
            if all(name in params and params[name].grad is None for name in names)
        }
        if self._unreached and age >= _PATIENCE:
            paths, self._unreached = [path for path, _ in fold((path, 0) for path in self._unreached)], {}
            # With no gradient at all, something else applies them, such as an optimizer inside the backward pass.
            if any(param.grad is not None for param in params.values()):
                yield Finding(
                    "unreached",
                    f"The plan trains {some(paths)}, but no gradient has reached them in {_PATIENCE} steps. Behind a "
                    "frozen input, reentrant activation checkpointing cuts them off: pass use_reentrant=False, or "
                    "call model.enable_input_require_grads(). If they are unused or were frozen after the build, "
                    "list them under frozen_modules.",
                )
