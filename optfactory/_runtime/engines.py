"""What wrappers and engines do not offer, whether an adapter names them or `discovery` finds them."""

from __future__ import annotations

from optfactory._runtime.needs import Capability, Obstacle

Lacks = dict[Capability, Obstacle]


def _not_final(cause: str, way_out: str) -> Lacks:
    return {Capability.FINAL_GRADIENTS: Obstacle(cause, way_out)}


def accumulation(what: str) -> Lacks:
    """`what` is the trainer's setting, as the start of a sentence."""
    return _not_final(
        f"{what}, so a gradient is not complete after one backward pass.", "Remove one of them."
    )


_USE_FSDP2 = "Leave it out, or shard the model with fully_shard (FSDP2)."
DDP = _not_final("DDP averages a gradient over the ranks only after it would have been used.", _USE_FSDP2)
FSDP1 = _not_final("FSDP1 reduces a gradient over the ranks only after it would have been used.", _USE_FSDP2)
DEEPSPEED = _not_final("DeepSpeed takes the gradients itself.", _USE_FSDP2)
PIPELINE = _not_final("a pipeline adds up the gradients of several backward passes.", "Leave it out.")
GRAD_SCALER = _not_final(
    "a GradScaler is in use, which unscales and checks the gradients only after they would have been used.",
    "Leave it out, or train in bfloat16 without the GradScaler.",
)

FSDP1_SHARDS: Lacks = FSDP1 | {
    Capability.SHAPES: Obstacle(
        "FSDP1 has flattened the weights, so they have no rows and are no matrices.",
        "Shard the model with fully_shard (FSDP2).",
    )
}
FSDP1_FLAT_PARAMETERS: Lacks = FSDP1 | {
    Capability.LIVE_FLAGS: Obstacle(
        "this goes by each parameter's name, and the groups hold flat parameters that join several.",
        "Set use_orig_params=True in FSDP1's config, or use FSDP2.",
    )
}


def fsdp1_with_copies(strategy: str) -> Lacks:
    """FSDP1's shards do not say over which ranks they are spread, so a norm is summed over all."""
    cause = f"FSDP1's {strategy} does not spread each weight over all ranks, so the norm would be wrong."
    return {
        Capability.GLOBAL_NORM: Obstacle(
            cause, "Leave it out, or use FSDP2. FSDP1 has its own clip_grad_norm_."
        )
    }


def deepspeed(steps_copies: bool, is_partitioned: bool) -> Lacks:
    """With ZeRO or mixed precision, DeepSpeed puts copies of the parameters into the groups.

    Under ZeRO a copy is one rank's flat piece of a whole group, and `step()` is called once for each piece.
    """
    lacks = DEEPSPEED | {
        Capability.NO_OTHER_CLIPPING: Obstacle(
            "DeepSpeed clips the gradients itself.", "Move the limit to gradient_clipping in its config."
        )
    }
    lacks[Capability.UNCLIPPED_GRADIENTS] = Obstacle(
        "DeepSpeed clips the gradients before the optimizer sees them.", "Leave it out, or use FSDP2 or DDP."
    )
    if steps_copies:
        lacks[Capability.LIVE_FLAGS] = Obstacle(
            "DeepSpeed settles once which parameters train, and steps flat copies of them.",
            "Use FSDP2 or DDP, or train each stage as a run of its own.",
        )
        lacks[Capability.ONE_CALL_A_STEP] = Obstacle(
            "DeepSpeed may call step() once for each piece of the model.",
            "Leave it out, or use FSDP2 or DDP. A schedule works as an lr_scheduler, or through transformers' adapter.",
        )
    if is_partitioned:
        lacks[Capability.WHOLE_TENSORS] = Obstacle(
            "it needs whole tensors, and DeepSpeed's ZeRO gives it flat partitions of each group.",
            "Use an elementwise algorithm, such as adamw or decoupled_lionw, or train with DDP.",
        )
    return lacks
