"""Train in stages with transformers' Trainer, and resume: python -m examples.train_transformers"""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from examples.staged_task import BATCH, CONFIG, CUT, STEPS, compare, loss_of, new_model, rows
from optfactory.integrations.transformers import configure_optimizer


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = new_model()

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {"loss": loss_of(self.model, input_ids)}


def new_trainer(model: nn.Module, folder: Path, **options: Any) -> Trainer:
    defaults = {
        "per_device_train_batch_size": BATCH,
        "max_steps": STEPS,
        "save_steps": CUT,
        "logging_steps": 4,
    }
    args = TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
    )
    dataset = [{"input_ids": row} for row in rows()]
    trainer = Trainer(model, args, train_dataset=dataset)
    configure_optimizer(trainer, CONFIG)
    return trainer


def main(folder: Path) -> None:
    unbroken, resumed = Model(), Model()
    new_trainer(unbroken, folder).train()
    new_trainer(resumed, folder).train(resume_from_checkpoint=str(folder / f"checkpoint-{CUT}"))
    compare(unbroken, resumed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
