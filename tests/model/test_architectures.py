"""Roles, stacks and feeders of transformers' architectures, built from their configs alone."""

import pytest
import torch
import transformers

from optfactory._model.inventory import take_inventory
from tests.model.sweep import build, disagreements

pytestmark = pytest.mark.sweep

FAMILIES = {
    "decoder": """GPT2LMHeadModel LlamaForCausalLM OPTForCausalLM BloomForCausalLM FalconForCausalLM
        CohereForCausalLM Gemma3ForCausalLM GPTNeoXForCausalLM MptForCausalLM Olmo2ForCausalLM""",
    "encoder": """BertForMaskedLM RobertaForSequenceClassification DebertaV2ForMaskedLM AlbertForMaskedLM
        DistilBertForSequenceClassification ElectraForMaskedLM ModernBertForMaskedLM XLNetLMHeadModel""",
    "encoder-decoder": "T5ForConditionalGeneration BartForConditionalGeneration MarianMTModel",
    "vision": """ViTForImageClassification SwinForImageClassification ConvNextForImageClassification
        ResNetForImageClassification Dinov2ForImageClassification BeitForImageClassification""",
    "speech": "WhisperForConditionalGeneration Wav2Vec2ForCTC Wav2Vec2ConformerModel HubertForCTC",
    "experts": "MixtralForCausalLM DeepseekV3ForCausalLM GptOssForCausalLM Qwen3MoeForCausalLM",
    "state-space": "MambaForCausalLM Mamba2ForCausalLM JambaForCausalLM RwkvForCausalLM",
    "multimodal": "LlavaForConditionalGeneration Qwen2VLForConditionalGeneration CLIPModel Blip2Model",
}
ARCHITECTURES = " ".join(FAMILIES.values()).split()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_roles_agree_with_the_oracle(name):
    assert disagreements(build(name)) == []


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("BertModel", []),
        ("CLIPModel", []),
        ("SiglipVisionModel", []),
        ("BertForPreTraining", ["cls.predictions.decoder", "cls.seq_relationship"]),
        ("BertForQuestionAnswering", ["qa_outputs"]),
        ("RobertaForSequenceClassification", ["classifier.out_proj"]),
        ("DistilBertForSequenceClassification", ["classifier"]),
        ("LlamaForSequenceClassification", ["score"]),
        ("ResNetForImageClassification", ["classifier.1"]),
        ("Wav2Vec2ForCTC", ["lm_head"]),
        ("LlavaForConditionalGeneration", ["lm_head"]),
    ],
)
def test_the_head_is_the_output_layer(name, heads):
    params = take_inventory(build(name))[0].params
    found = [info.names[-1] for info in params if "head" in info.roles and len(info.shape) == 2]
    assert found == [f"{head}.weight" for head in heads]


WIDTH = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
TEXT = {**WIDTH, "vocab_size": 50}
IMAGE = {**WIDTH, "image_size": 8, "patch_size": 4}
SEQ2SEQ = {**TEXT, "decoder_layers": 2, "decoder_attention_heads": 2}
TOKENS = {"input_ids": torch.tensor([[5, 7, 7, 7, 7, 2]])}
PIXELS = {"pixel_values": torch.ones(1, 3, 8, 8)}
DECODED = {"decoder_input_ids": torch.tensor([[2, 5]])}
RUNNABLE = {
    "GPT2LMHeadModel": (TEXT, TOKENS, [3]),
    "OPTForCausalLM": ({**TEXT, "word_embed_proj_dim": 8}, TOKENS, [3]),
    "BloomForCausalLM": (TEXT, TOKENS, [3]),
    "MambaForCausalLM": (TEXT, TOKENS, [3]),
    "MixtralForCausalLM": ({**TEXT, "num_key_value_heads": 2, "intermediate_size": 8}, TOKENS, [3]),
    "BertForSequenceClassification": (TEXT, TOKENS, [3]),
    "ElectraForMaskedLM": (TEXT, TOKENS, [3]),
    "BartForConditionalGeneration": (SEQ2SEQ, TOKENS | DECODED, [3, 2]),
    "MBartForConditionalGeneration": (SEQ2SEQ, TOKENS | DECODED, [3, 2]),
    "T5ForConditionalGeneration": ({**TEXT, "num_decoder_layers": 2}, TOKENS | DECODED, [3, 2]),
    "ViTForImageClassification": (IMAGE, PIXELS, [3]),
    "CLIPVisionModelWithProjection": (IMAGE, PIXELS, [3]),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 8], "depths": [1, 1]}, PIXELS, [2]),
    "WhisperForConditionalGeneration": (
        {**SEQ2SEQ, "pad_token_id": 0, "max_source_positions": 4},
        {"input_features": torch.ones(1, 80, 8), **DECODED},
        [3, 2],
    ),
    "LlavaForConditionalGeneration": (
        {
            "vision_config": {**IMAGE, "model_type": "clip_vision_model"},
            "text_config": {**TEXT, "model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 8},
            "image_token_index": 7,
        },
        TOKENS | PIXELS,
        [3, 2],
    ),
}


@pytest.mark.parametrize("name", RUNNABLE)
def test_feeders_are_what_the_gradient_of_a_stacks_output_reaches(name):
    settings, inputs, depths = RUNNABLE[name]
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings)).eval().requires_grad_()
    inventory, params = take_inventory(model)
    assert list(inventory.stacks.values()) == depths

    outputs = {}
    for stack in inventory.stacks:
        model.get_submodule(stack)[0].register_forward_hook(
            lambda _module, _inputs, output, stack=stack: outputs.update({stack: output})
        )
    final = model(**inputs)[0]

    def reached(output):
        tensor = output[0] if isinstance(output, tuple) else output
        grads = torch.autograd.grad(tensor.sum(), params, retain_graph=True, allow_unused=True)
        return {index for index, grad in enumerate(grads) if grad is not None}

    used = reached(final)
    for stack, output in outputs.items():
        inside = {index for index, info in enumerate(inventory.params) if info.name.startswith(f"{stack}.")}
        wrong = (inventory.feeders(stack) & used) ^ (reached(output) - inside)
        assert [inventory.params[index].name for index in wrong] == []
