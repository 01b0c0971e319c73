"""The words that the field uses for the pieces of a model. No architecture is named here."""

from __future__ import annotations

import re
from functools import lru_cache

_VOCABULARY = {
    # Parameters
    "bias": r"bias|biases",
    "gain": r"weight|w|gain|g|gamma|scale",
    "position": r"pos|position\w*|pe|ape|wpe|rel|relative",
    "shift": r"b|beta|shift|offset",
    "table": r"table",
    "token": r"emb|embed\w*|pos|position\w*|pe|ape|wpe|wte|tokens?|cls|latents|queries",
    "weight": r"weight|w|kernel|proj",
    # Modules
    "accessory": r"heads?|classifiers?|embed\w*|proj|project\w*|mergers?|experts",
    "adapter": r"lora",
    "attention": r"attention|attn",
    "auxiliary": r"aux|auxiliary",
    "backbone": r"backbone|trunk",
    "branch": r"branch",
    "embedding": r"emb|embed\w*|wpe|wte",
    "experts": r"experts",
    "features": r"pool\w*|project\w*|merger|adapter|connector|neck",
    "final": r"final|head|classifier|pooler",
    "head": r"head|classifier",
    "norm": r"\w*norm|ln|rms",
    "output": r"heads?|classifiers?|class|cls|score|logits?|predict\w*|outputs?|out",
    "patch": r"patch",
    "pooler": r"pool\w*",
    "residual": r"res|residual",
    "router": r"router|gating",
    "shared": r"shared",
    "stem": r"stem",
    "task": r"heads?|classifiers?",
    # Attributes
    "epsilon": r"eps|epsilon",
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@lru_cache(maxsize=8192)
def name_has(name: str, topic: str) -> bool:
    """Whether a whole word of a dotted, snake_case or CamelCase name belongs to the topic."""
    return any(re.fullmatch(_VOCABULARY[topic], word.lower()) for word in _WORD.findall(name))
