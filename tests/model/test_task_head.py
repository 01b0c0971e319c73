"""`role: task_head` on plain modules, under wrappers, and on transformers' task classes."""

import copy
from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from optfactory import plan_optimizer
from tests.model.sweep import build
from tests.model.task_sweep import TASKS, outside_the_bare_model, task_classes, task_head, without_its_prefix
from tests.models import Decoder

PROBE = {"name": "adamw", "train_only": {"role": "task_head"}}
SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


class Net(nn.Module):
    """Members in the order of their use."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def mlp(*widths):
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


def blocks():
    return nn.ModuleList(Net(up=nn.Linear(8, 16), down=nn.Linear(16, 8)) for _ in range(3))


def encoder():
    return Net(embed=nn.Embedding(20, 8), layers=blocks(), norm=nn.LayerNorm(8))


def small(name, **settings):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SMALL, **settings))


def members(names):
    return {name.partition(".")[0] for name in names}


PLAIN = {
    "a backbone and two layers": (
        lambda: Net(body=encoder(), fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 2)),
        "fc1 fc2",
    ),
    "a norm on a backbone": (lambda: Net(body=encoder(), ln=nn.LayerNorm(8), fc=nn.Linear(8, 2)), "ln fc"),
    "a projector": (lambda: Net(body=encoder(), projector=mlp(8, 16, 8)), "projector"),
    "two outputs": (lambda: Net(body=encoder(), mean=nn.Linear(8, 3), spread=nn.Linear(8, 3)), "mean spread"),
    "a final norm beside the blocks": (
        lambda: Net(
            embed=nn.Embedding(20, 8),
            layers=blocks(),
            norm=nn.LayerNorm(8),
            a=nn.Linear(8, 8),
            b=nn.Linear(8, 2),
        ),
        "a b",
    ),
    "two chains": (lambda: Net(features=mlp(4, 8, 8), top=mlp(8, 6, 2)), "top"),
    "one chain": (lambda: mlp(4, 8, 6, 2), "4"),
    "a chain of a backbone and a chain": (
        lambda: nn.Sequential(OrderedDict(a=encoder(), b=mlp(8, 6, 2))),
        "b",
    ),
    "convolutions and linear layers": (
        lambda: Net(
            conv1=nn.Conv2d(1, 4, 3), conv2=nn.Conv2d(4, 8, 3), fc1=nn.Linear(32, 6), fc2=nn.Linear(6, 2)
        ),
        "fc1 fc2",
    ),
    "a recurrent layer": (
        lambda: Net(embed=nn.Embedding(20, 8), rnn=nn.LSTM(8, 8), hidden=nn.Linear(8, 8), fc=nn.Linear(8, 2)),
        "hidden fc",
    ),
    "a named head without blocks": (
        lambda: Net(
            stem=nn.Linear(4, 8), head=Net(norm=nn.LayerNorm(8), dense=nn.Linear(8, 8), out=nn.Linear(8, 2))
        ),
        "head",
    ),
    "two towers": (
        lambda: Net(a=encoder(), b=encoder(), fuse=nn.Linear(16, 8), fc=nn.Linear(8, 2)),
        "fuse fc",
    ),
    "a pretrained encoder with its pooler": (
        lambda: Net(bert=small("BertModel"), dense=nn.Linear(8, 8), fc=nn.Linear(8, 2)),
        "dense fc",
    ),
    "a bare backbone": (encoder, ""),
    "a bare pretrained encoder": (lambda: small("BertModel"), ""),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_the_task_head_of_a_plain_module_is_what_follows_its_backbone(kind):
    make, heads = PLAIN[kind]
    model = make()
    assert task_head(model) == {
        name for name, _ in model.named_parameters() if members([name]) <= {*heads.split()}
    }


def test_a_tied_head_is_no_task_head_but_its_transform_and_bias_are():
    assert task_head(Decoder()) == {"output.weight"}
    assert not task_head(Decoder(tied=True))
    found = {name.removeprefix("cls.predictions.") for name in task_head(small("BertForMaskedLM"))}
    assert found == {
        "bias",
        *(f"transform.{a}.{b}" for a in ("dense", "LayerNorm") for b in ("weight", "bias")),
    }


def test_a_value_head_beside_a_language_model_joins_its_head():
    model = Net(lm=small("LlamaForCausalLM", intermediate_size=8), value=nn.Linear(8, 1, bias=False))
    assert task_head(model) == {"lm.lm_head.weight", "value.weight"}


def test_torchs_wrappers_change_nothing():
    model = small("DistilBertForSequenceClassification")
    expected = task_head(model)
    model.distilbert, model.pre_classifier = map(checkpoint_wrapper, (model.distilbert, model.pre_classifier))
    assert members(expected) == {"pre_classifier", "classifier"}
    assert task_head(nn.DataParallel(torch.compile(model, backend="eager"))) == expected


@pytest.mark.parametrize(
    ("name", "target"),
    [("DistilBertForSequenceClassification", "q_lin"), ("RobertaForSequenceClassification", "query")],
)
def test_pefts_copies_of_a_head_train_and_its_adapters_do_not(name, target):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small(name), peft.LoraConfig(task_type="SEQ_CLS", target_modules=[target]))
    plan = plan_optimizer(model, PROBE)
    assert set(plan.trainable) == {key for key, _ in model.named_parameters() if "modules_to_save" in key}
    assert len(plan.trainable) == 4
    assert not plan.warnings


def test_a_prefix_encoder_is_no_task_head():
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2, prefix_projection=True)
    found = task_head(peft.get_peft_model(small("BertForSequenceClassification"), config))
    assert found
    assert all(".classifier." in name for name in found)


def test_each_model_of_a_pair_has_its_own_task_head():
    def make(outputs):
        return Net(body=encoder(), fc1=nn.Linear(8, 8), fc2=nn.Linear(8, outputs))

    for pair in (Net(actor=make(8), critic=make(1)), {"actor": make(5), "critic": make(1)}):
        for name in ("critic", "actor")[: 1 + isinstance(pair, dict)]:
            found = plan_optimizer(pair, PROBE | {"scope": {"modules": name}}).trainable
            assert {key.rpartition(".")[0] for key in found} == {f"{name}.fc1", f"{name}.fc2"}


def test_a_scope_without_the_models_head_has_its_own_task_head():
    generator = Net(body=encoder(), fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 5))
    model = Net(
        generator=generator, discriminator=Net(inlet=nn.Linear(5, 8), layers=blocks(), fc=nn.Linear(8, 1))
    )
    found = plan_optimizer(model, PROBE | {"scope": {"modules": "generator"}}).trainable
    assert {key.rpartition(".")[0] for key in found} == {"generator.fc1", "generator.fc2"}


def test_a_pipeline_part_has_the_task_head_of_the_whole():
    whole = Net(body=encoder(), fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 2))
    part = Net(fc1=copy.deepcopy(whole.fc1))
    rule = {"name": "fast", "role": "task_head", "lr_scale": 10}
    plan = plan_optimizer(part, {"name": "adamw", "param_groups": [rule]}, whole=whole)
    assert "fc1.weight" in next(group for group in plan.groups if group.name == "fast").param_names


def test_a_last_layer_that_may_be_no_head_is_left_out_with_a_warning():
    model = Net(embed=nn.Embedding(20, 8), layers=blocks(), last=nn.Linear(8, 8))
    plan = plan_optimizer(model, {"name": "adamw", "disable_grad": {"role": ["task_head", "embedding"]}})
    assert plan.frozen == ("embed.weight",)
    assert "task_head fits last.weight" in plan.warnings[0]


FAMILIES = """Albert Bart Bert Bloom ConvNext DebertaV2 Dinov2 DistilBert DPT Electra GPT2 Marian MobileNetV2
ModernBert ResNet Roberta Segformer Swin T5 ViT Wav2Vec2 Whisper XLNet Yolos""".split()  # noqa: SIM905
CLASSES = {
    name: bare_names
    for task in TASKS
    for name, bare_names in task_classes(task)
    if name.partition("For")[0].removesuffix("LMHeadModel").removesuffix("MTModel") in FAMILIES
}
# They hold an encoder or a decoder, and not the bare model.
HEADS = {
    "BartForCausalLM": set(),
    "MarianForCausalLM": set(),
    "T5ForConditionalGeneration": set(),
    "T5ForQuestionAnswering": {"qa_outputs"},
    "T5ForTokenClassification": {"classifier"},
    "WhisperForAudioClassification": {"projector", "classifier"},
    "WhisperForCausalLM": set(),
}
# A neck of blocks looks like more of the backbone, and DeBERTa's forward names its backbone again at the end.
NEED_THEIR_PREFIX = {"DPTForDepthEstimation", "DPTForSemanticSegmentation", "DebertaV2ForMaskedLM"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CLASSES)
def test_the_task_head_is_what_a_task_class_adds_to_its_bare_model(name):
    model = build(name)
    if name in HEADS:
        assert members(task_head(model)) == HEADS[name]
    else:
        expected = outside_the_bare_model(model, CLASSES[name])
        assert task_head(model) == expected
        assert (task_head(without_its_prefix(model)) == expected) is (name not in NEED_THEIR_PREFIX)
