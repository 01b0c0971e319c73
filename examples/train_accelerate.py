"""Train in stages in a plain Accelerate loop, and resume: accelerate launch -m examples.train_accelerate FOLDER"""

import sys
from pathlib import Path

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import DataLoader

import optfactory
from examples.staged_task import BATCH, CONFIG, CUT, compare, loss_of, new_model, rows


def train(folder: Path, resume: bool = False) -> nn.Module:
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    model, loader = new_model(), DataLoader(rows(), BATCH // accelerator.num_processes)
    optimizer = optfactory.build_optimizer(model, CONFIG)
    with optfactory.all_stages_trainable(optimizer):
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume:
        accelerator.load_state(str(folder))
        loader = accelerator.skip_first_batches(loader, CUT)
    for step, tokens in enumerate(loader, CUT if resume else 0):
        if step == CUT and not resume:
            accelerator.save_state(str(folder))
        accelerator.backward(loss_of(model, tokens))
        optimizer.step()
        optimizer.zero_grad()
    accelerator.wait_for_everyone()
    return model


def main(folder: Path) -> None:
    compare(train(folder), train(folder, resume=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
