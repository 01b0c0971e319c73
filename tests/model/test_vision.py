"""Depth and roles on timm's and torchvision's models, against a real forward pass and timm's own choices."""

import copy
import warnings
from functools import cache
from itertools import pairwise

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from optfactory import plan_optimizer

pytestmark = pytest.mark.composer  # That environment has torchvision.

TIMM = """
beit_base_patch16_224 cait_xxs24_224 caformer_s18 coatnet_0_rw_224 convit_tiny convmixer_768_32 convnext_tiny
convnextv2_tiny cspresnet50 davit_tiny deit3_small_patch16_224 deit_tiny_distilled_patch16_224 densenet121 dpn68
edgenext_small efficientformer_l1 efficientnet_b0 efficientnetv2_s eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf
gcvit_xxtiny ghostnet_100 gmlp_s16_224 hiera_tiny_224 inception_next_tiny levit_128s maxvit_tiny_tf_224 mixer_b16_224
mobilenetv2_100 mobilenetv3_large_100 mobilevit_s nfnet_f0 pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_004 repvgg_a0
res2net50_26w_4s resmlp_12_224 resnet18 resnet50 resnetv2_50 resnext50_32x4d swin_base_patch4_window7_224
swinv2_tiny_window8_256 twins_pcpvt_small vgg11_bn vit_base_patch16_224 vit_small_patch14_dinov2 xcit_tiny_12_p16_224
""".split()  # noqa: SIM905
TORCHVISION = {
    "resnet50": 16,
    "swin_b": 24,
    "convnext_tiny": 18,
    "densenet121": 58,
    "regnet_y_400mf": 16,
    "vit_b_16": 12,
    "vgg16_bn": 13,
    "efficientnet_b0": 16,
    "mobilenet_v2": 17,
    "shufflenet_v2_x1_0": 16,
}
# These are used between two blocks of one list, which only running the model would show.
USED_INSIDE_A_LOOP = {"timm:convit_tiny": "cls_token", "timm:twins_pcpvt_small": "pos_block"}
HEADLESS = {"eva02_tiny_patch14_224", "vit_small_patch14_dinov2"}
BLOCK = {"name": "adamw", "lr": 1.0, "depth": "blocks", "layer_decay": 0.9}


@cache
def build(name):
    import timm
    import torchvision

    library, _, name = name.partition(":")
    make = timm.create_model if library == "timm" else torchvision.models.get_model
    try:
        with torch.device("meta"):
            return make(name).to("meta")
    except (RuntimeError, NotImplementedError):  # Some constructors read the values of a tensor.
        return make(name).to("meta")


def scales(model):
    return {
        name: group.options["lr"]
        for group in plan_optimizer(model, BLOCK).groups
        for name in group.param_names
    }


def in_order_of_first_use(model, forward=None):
    names, used = {id(param): name for name, param in model.named_parameters()}, {}

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ != "__get__":
                used.update({names[id(x)]: None for x in tree_leaves((args, kwargs)) if id(x) in names})
            return function(*args, **kwargs or {})

    size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    with Recorder(), torch.no_grad():
        (forward or model)(torch.empty(2, *size, device="meta"))
    return list(used)


@pytest.mark.parametrize("name", [*(f"timm:{n}" for n in TIMM), *(f"torchvision:{n}" for n in TORCHVISION)])
def test_scales_never_fall_along_the_forward_pass(name):
    found = scales(build(name))
    order = in_order_of_first_use(build(name))
    order = [key for key in order if not key.startswith(USED_INSIDE_A_LOOP.get(name, ()))]
    assert [(a, b) for a, b in pairwise(order) if found[b] < found[a]] == []
    assert found[order[0]] < found[order[-1]] == 1


@pytest.mark.parametrize(("name", "blocks"), TORCHVISION.items())
def test_the_number_of_blocks(name, blocks):
    lowest = min(scales(build(f"torchvision:{name}")).values())
    assert lowest == pytest.approx(0.9 ** (blocks + ("vgg" not in name)))  # Nothing feeds VGG's first layer.


def test_depth_is_as_fine_as_timms():
    from timm.optim import param_groups_layer_decay

    coarser = {}
    for name in TIMM:
        model = build(f"timm:{name}")
        theirs = len({group["lr_scale"] for group in param_groups_layer_decay(model, layer_decay=0.9)})
        if (ours := len(set(scales(model).values()))) < theirs:
            coarser[name] = ours, theirs
    assert len(coarser) <= 2, coarser


def test_no_decay_is_timms_choice():
    from timm.optim import create_optimizer_v2

    differing = {}
    for name in TIMM:
        model = build(f"timm:{name}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            groups = create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups
        exempt = {id(param) for group in groups if not group["weight_decay"] for param in group["params"]}
        theirs = {key for key, param in model.named_parameters() if id(param) in exempt}
        ours = set(
            plan_optimizer(model, {"name": "adamw", "param_groups": [{"role": "no_decay"}]})
            .groups[1]
            .param_names
        )
        if ours != theirs:
            differing[name] = sorted(ours - theirs)[:2], sorted(theirs - ours)[:2]
    assert len(differing) <= 0.1 * len(TIMM), differing


def task_head(model):
    return set(plan_optimizer(model, {"name": "adamw", "train_only": {"role": "task_head"}}).trainable)


@pytest.mark.parametrize("name", [name for name in TIMM if name not in HEADLESS])
def test_the_task_head_has_what_timm_resets_and_nothing_that_makes_its_features(name):
    model = build(f"timm:{name}")
    found, headless = task_head(model), copy.deepcopy(model)
    headless.reset_classifier(0)
    assert found >= dict(model.named_parameters()).keys() - dict(headless.named_parameters()).keys() != set()
    assert found.isdisjoint(in_order_of_first_use(model, model.forward_features))


@pytest.mark.parametrize("name", [*TORCHVISION, "alexnet", "maxvit_t", "mobilenet_v3_small", "squeezenet1_0"])
def test_the_task_head_of_torchvisions_classifiers_is_their_last_member(name):
    model = build(f"torchvision:{name}")
    last = list(dict(model.named_children()))[-1]
    assert task_head(model) == {key for key, _ in model.named_parameters() if key.startswith(f"{last}.")}


@pytest.mark.parametrize(
    "name", ["fcn_resnet50", "lraspp_mobilenet_v3_large", "fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"]
)
def test_the_task_head_of_a_detector_or_a_segmenter_is_all_but_its_backbone(name):
    import torchvision

    with torch.device("meta"):
        model = torchvision.models.get_model(name, weights_backbone=None)
    assert task_head(model) == {key for key, _ in model.named_parameters() if not key.startswith("backbone.")}
