"""Judge `task_head` on transformers' task classes, by the class that `AutoModel` gives for the same config.

Whatever lies outside the instance of that class is the task's, unless it is an embedding. Each model is judged
twice: as it is, and with `base_model_prefix` hidden, so that only its structure shows the backbone.
`python -m tests.model.task_sweep` judges every task class that builds from its default config.
"""

import warnings
from collections import Counter

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from optfactory._model.inventory import take_inventory
from tests.model.sweep import build

TASKS = """SEQUENCE_CLASSIFICATION TOKEN_CLASSIFICATION QUESTION_ANSWERING MULTIPLE_CHOICE MASKED_LM CAUSAL_LM
SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ IMAGE_CLASSIFICATION AUDIO_CLASSIFICATION CTC OBJECT_DETECTION
SEMANTIC_SEGMENTATION UNIVERSAL_SEGMENTATION DEPTH_ESTIMATION""".split()  # noqa: SIM905


def task_classes(task):
    """Each class's name, with the names of the bare models of its type."""
    for kind, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
        for name in [names] if isinstance(names, str) else names:
            yield name, modeling_auto.MODEL_MAPPING_NAMES.get(kind, ())


def task_head(model):
    inventory, _ = take_inventory(model)
    return {inventory.params[at].name for at in inventory.roles().get("task_head", ())}


def outside_the_bare_model(model, bare_names):
    """None if the model holds no bare model."""
    bare_names = [bare_names] if isinstance(bare_names, str) else bare_names
    bare = [child for child in model.children() if type(child).__name__ in bare_names]
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    taken = {id(param) for module in bare + tables for param in module.parameters()}
    return {name for name, param in model.named_parameters() if id(param) not in taken} if bare else None


def without_its_prefix(model):
    model.__class__ = type(
        "Plain", (type(model),), {"base_model_prefix": "", "__module__": type(model).__module__}
    )
    return model


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    totals = Counter()
    for name, bare_names in dict(pair for task in TASKS for pair in task_classes(task)).items():
        try:
            model = build(name)
        except Exception:
            totals["do not build"] += 1
            continue
        if (expected := outside_the_bare_model(model, bare_names)) is None:
            totals["hold no bare model"] += 1
            continue
        totals["judged"] += 1
        for how, found in (("stated", task_head(model)), ("inferred", task_head(without_its_prefix(model)))):
            totals[f"agree when {how}"] += found == expected
            if found != expected:
                print(
                    name,
                    how,
                    "adds",
                    sorted(found - expected)[:3],
                    "lacks",
                    sorted(expected - found)[:3],
                    flush=True,
                )
    print(dict(totals))


if __name__ == "__main__":
    main()
