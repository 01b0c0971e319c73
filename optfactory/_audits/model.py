"""Notice a model whose parameters are no longer those that the optimizer holds."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from optfactory._audits.audit import Audit, Finding, View
from optfactory._model.inventory import named_parameters
from optfactory._problems import some
from optfactory._torch_private import fsdp2_shards
from optfactory.optim._groups import entries


class ModelAudit(Audit):
    interval = 100

    def look(self, view: View) -> Iterator[Finding]:
        if view.model is None:
            return
        live: set[Tensor] = set(view.model.parameters())
        held = {param for group in view.optimizer.param_groups for param in group["params"]}
        strays = {param for param in live - held if param.requires_grad}
        gone = {
            name: param
            for name, param, _ in entries(view.optimizer)
            if param not in live and view.setup.trains(name, param)
        }
        if not strays and not gone:
            return
        shards = fsdp2_shards(view.model)  # A unit that is still gathered shows copies in their place.
        live = {shards.get(param, param) for param in live}
        strays = {shards.get(param, param) for param in strays} - held
        names = {name: shards.get(param, param) for name, param in named_parameters(view.model).items()}
        strays -= {param for name, param in names.items() if name in view.setup.elsewhere}
        replaced = [name for name in gone if name in names and gone[name] not in live]
        # Stand-ins that do get gradients, such as master weights, are fine.
        if any(gone[name].grad is not None for name in replaced):
            return
        if replaced:
            raise RuntimeError(
                f"The optimizer holds tensors that the model no longer uses, so it would not train {some(replaced)}. "
                "Build it after whatever replaces parameters: fully_shard, to_empty, resize_token_embeddings, "
                "or load_state_dict with assign=True. After a forward pass under FSDP2, call model.reshard() first."
            )
        if strays and not held.isdisjoint(live):
            yield Finding(
                "strays",
                f"These parameters require a gradient but are in no group, so they will not train: "
                f"{some([name for name, param in names.items() if param in strays])}. "
                "They were added or unfrozen after the optimizer was built.",
            )
