"""sentence-transformers' trainer, whose loss may own weights. Its own optimizer is the oracle."""

import os

import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from optfactory import ConfigWarning
from optfactory.integrations.transformers import configure_optimizer
from tests.integrations.trainers import as_launched
from tests.models import moved, weights
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.sweep  # The import alone takes seconds.

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
BLOCK = {"name": "adamw", "lr": "${trainer:learning_rate}", "weight_decay": 0}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def new_trainer(encoder, folder, cfg=BLOCK, kind="softmax", seed=0, **options):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(seed)
    model = st.SentenceTransformer(encoder, device="cpu")
    pairs = {"first": list("abcdefgh"), "second": list("cdefghab")}
    data, loss = Dataset.from_dict(pairs | {"label": [0, 1] * 4}), losses.SoftmaxLoss(model, 8, 2)
    if kind == "several":
        data = {"labelled": data, "pairs": Dataset.from_dict(pairs)}
        loss = {"labelled": loss, "pairs": losses.MultipleNegativesRankingLoss(model)}
    elif kind == "guided":
        guide = st.SentenceTransformer(encoder, device="cpu")
        data, loss = Dataset.from_dict(pairs), losses.GISTEmbedLoss(model, guide)
    defaults = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    args = st.SentenceTransformerTrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
    )
    trainer = st.SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss)
    if cfg:
        configure_optimizer(trainer, cfg)
    return trainer


def trained(trainer, resume=None):
    """The weights of the model and the loss."""
    trainer.train(resume)
    return weights(trainer.loss["labelled"] if isinstance(trainer.loss, dict) else trainer.loss)


def names_in(trainer):
    return [name for group in trainer.optimizer.param_groups for name in group["param_names"]]


@pytest.mark.parametrize(
    ("kind", "prefixes"),
    [("softmax", {"loss.classifier"}), ("several", {"loss.labelled.classifier"}), ("guided", set())],
)
def test_the_losss_weights_train_as_under_the_trainers_own_optimizer(kind, prefixes, encoder, tmp_path):
    expected = trained(new_trainer(encoder, tmp_path, None, kind))
    trainer = new_trainer(encoder, tmp_path, BLOCK | {"fused": True}, kind)
    torch.testing.assert_close(trained(trainer), expected, rtol=0, atol=1e-6)
    of_loss = set(names_in(trainer)) - dict(trainer.model.named_parameters()).keys()
    assert {name.rpartition(".")[0] for name in of_loss} == prefixes


def test_selectors_reach_the_losss_weights_and_stages_resume_with_them(encoder, tmp_path):
    cfg = BLOCK | {"stages": [{"steps": 3, "train_only": {"modules": "loss"}}, {}]}
    first = new_trainer(encoder, tmp_path / "first", cfg, max_steps=2)
    before = weights(first.loss)
    first.train()
    assert moved(first.loss, before) == {"classifier.weight", "classifier.bias"}

    unbroken = trained(new_trainer(encoder, tmp_path, cfg))
    resumed = trained(new_trainer(encoder, tmp_path, cfg, seed=1), str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_checkpoint_whose_optimizer_lacks_the_losss_weights_resumes_without_them(
    encoder, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("optfactory.integrations.transformers.has_loss_module", lambda trainer: False)
        with pytest.warns(ConfigWarning, match=r"train tensors that are outside the model \(2\)"):
            unbroken = trained(new_trainer(encoder, tmp_path))
    with pytest.warns(ConfigWarning) as caught:
        resumed = trained(new_trainer(encoder, tmp_path), str(tmp_path / "checkpoint-2"))
    assert any("saved without the weights that the loss owns" in str(w.message) for w in caught)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_learning_rate_mapping_is_named_unless_a_rule_does_the_same(encoder, tmp_path):
    mapping = {"learning_rate_mapping": {"classifier": 0.5}, "save_strategy": "no"}
    message = r"SentenceTransformerTrainer.* give lr=0\.5 to loss\.classifier.*learning_rate_mapping="
    with pytest.warns(ConfigWarning, match=message):
        new_trainer(encoder, tmp_path, **mapping).train()
    cfg = BLOCK | {"fused": True, "param_groups": [{"param_str_match": "classifier", "lr": 0.5}]}
    expected = trained(new_trainer(encoder, tmp_path, None, **mapping))
    torch.testing.assert_close(
        trained(new_trainer(encoder, tmp_path, cfg, **mapping)), expected, rtol=0, atol=1e-6
    )


def test_an_optim_whose_package_is_missing_is_not_blamed_on_the_subclass(encoder, tmp_path):
    """The trainer's own code would need bitsandbytes for this `optim`."""
    with pytest.warns(ConfigWarning) as caught:
        new_trainer(encoder, tmp_path, kind="guided", optim="adamw_bnb_8bit", max_steps=1).train()
    said = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    assert [text.partition("ignored: ")[2] for text in said] == ["optim=adamw_bnb_8bit."]


def under_ddp(encoder, folder):
    as_launched()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 2, "ddp_find_unused_parameters": True}
    cfg = BLOCK | {"clip_grad_norm": 0.01, "stages": [{"steps": 1, "train_only": {"modules": "encoder"}}, {}]}
    trainer = new_trainer(encoder, folder, cfg, seed=torch.distributed.get_rank(), **options)
    before = trainer.loss.classifier.weight.detach().clone()
    return before, trained(trainer)


def test_the_ranks_agree_on_the_losss_weights_under_ddp(encoder, tmp_path):
    (before, first), (_, second) = run_on_ranks(under_ddp, encoder, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["classifier.weight"], before)
