"""The names of transformers' `optim` argument that are no class of ours or of torch."""

from __future__ import annotations

from typing import Any

SHORT_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw_8bit": ("adamw", {"state_dtype": "int8"}),
    "lion_8bit": ("lion", {"state_dtype": "int8"}),
    "adamw_torch": ("adamw", {}),
    "adamw_torch_fused": ("adamw", {"fused": True}),
}
"""These work: each is another name with some arguments."""

_LOW_RANK = (
    ", param_groups: [{{role: matrix, extra: {{rank: 128, update_proj_gap: 200, proj_type: std, {}}}}}]"
)
_GALORE = _LOW_RANK.format("scale: 0.25")
_APOLLO = _LOW_RANK.format("scale: 1, proj: random, scale_type: channel")
_NAMES_BY_BLOCK = {
    "adamw": "adamw_hf adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused paged_adamw_32bit",
    "adamw, state_dtype: bfloat16": "adamw_anyprecision",
    "adamw, state_dtype: int8": "adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit",
    "torchao.optim.AdamW4bit": "adamw_torch_4bit",
    "optimi.StableAdamW": "stable_adamw",
    "grokadamw.GrokAdamW": "grokadamw",
    "lion": "lion_32bit paged_lion_32bit",
    "lion, state_dtype: int8": "paged_lion_8bit",
    "rmsprop": "rmsprop_bnb rmsprop_bnb_32bit",
    "bitsandbytes.optim.RMSprop8bit": "rmsprop_bnb_8bit",
    "bitsandbytes.optim.AdEMAMix": "ademamix paged_ademamix_32bit",
    "bitsandbytes.optim.AdEMAMix8bit": "ademamix_8bit paged_ademamix_8bit",
    "schedulefree.AdamWScheduleFree": "schedule_free_adamw",
    "schedulefree.RAdamScheduleFree": "schedule_free_radam",
    "schedulefree.SGDScheduleFree": "schedule_free_sgd",
    "sgd": "lomo",
    "adafactor": "adalomo",
    f"galore_torch.GaLoreAdamW{_GALORE}": "galore_adamw galore_adamw_layerwise",
    f"galore_torch.GaLoreAdamW8bit{_GALORE}": "galore_adamw_8bit galore_adamw_8bit_layerwise",
    f"galore_torch.GaLoreAdafactor{_GALORE}": "galore_adafactor galore_adafactor_layerwise",
    f"apollo_torch.APOLLOAdamW{_APOLLO}": "apollo_adamw apollo_adamw_layerwise",
}
NEAREST_BLOCKS = {
    name: f"{{name: {block}}}" for block, names in _NAMES_BY_BLOCK.items() for name in names.split()
}
"""These are refused, since the block may lack something that the name promises, such as paging."""
