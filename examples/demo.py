"""Train a language model on Python's own manual, with the optimizer from a YAML file.

python -m examples.demo                                  # a small built-in model, offline
python -m examples.demo --model distilbert/distilgpt2    # a pretrained one
"""

import argparse
import sys
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn
from torch.nn import functional as F

import optfactory
from examples.tiny_model import TinyLM

LENGTH, BATCH = 64, 8
BLOCKS = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"


def load(name: str | None) -> tuple[nn.Module, Tensor]:
    """The model, and the text as rows of its tokens."""
    text = "\n".join(dict.fromkeys(" ".join(topic.split()) for topic in topics.values()))
    if name:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    else:
        model, tokens = TinyLM(length=LENGTH), list(text.encode())
    rows = torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH + 1)
    return model, rows[torch.randperm(len(rows))]


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    output = model(rows[:, :-1])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    loss = torch.stack([loss_of(model, batch) for batch in rows.split(BATCH)]).mean().item()
    model.train()
    return loss


def chart(label: str, values: list[float], rows: int = 4) -> str:
    """The values from left to right, as columns of blocks."""
    columns = torch.stack([part.mean() for part in torch.tensor(values).tensor_split(min(len(values), 60))])
    low, high = columns.nan_to_num().aminmax()
    heights = (1 + (columns - low) / (high - low) * (8 * rows - 1)).nan_to_num(1).round().long()
    notes = {rows - 1: f"{label} {high:.3g}", 0: f"{low:.3g}"}
    return "\n".join(
        f"{notes.get(row, ''):>14} " + "".join(BLOCKS[level] for level in (heights - 8 * row).clamp(0, 8))
        for row in reversed(range(rows))
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="yamls/demo.yaml")
    parser.add_argument("--model", help="a causal language model's Hugging Face name or folder")
    parser.add_argument("--steps", type=int, help="default: 200, or 30 for a pretrained model")
    args = parser.parse_args(argv)
    steps = args.steps or (30 if args.model else 200)

    torch.manual_seed(0)
    model, rows = load(args.model)
    held_out, rows = rows[: 4 * BATCH], rows[4 * BATCH :]
    console = Console(highlight=False)
    console.print(optfactory.plan_optimizer(model, args.config, total_steps=steps), "")
    optimizer = optfactory.build_optimizer(model, args.config, total_steps=steps)
    with optfactory.all_stages_trainable(optimizer):
        frozen = [(param, param.clone()) for param in model.parameters() if not param.requires_grad]

    before, losses, rates = evaluate(model, held_out), [], []
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}"), console=console) as bar:
        task = bar.add_task("Training", total=steps, loss="")
        for _ in range(steps):
            loss = loss_of(model, rows[torch.randint(len(rows), (BATCH,))])
            loss.backward()
            losses.append(loss.item())
            rates.append(max(float(group["lr"]) for group in optimizer.param_groups))
            optimizer.step()
            optimizer.zero_grad()
            bar.update(task, advance=1, loss=f"loss {loss.item():.3f}")
    after = evaluate(model, held_out)

    console.print(chart("loss", losses), chart("rate", rates), sep="\n")
    if stats := optfactory.step_stats(optimizer):
        console.print("Last measured:", *(f"{key}={stats[key]:.3g}" for key in stats if "/" not in key))
    unchanged = sum(torch.equal(param, copy) for param, copy in frozen)
    console.print(f"Held-out loss: {before:.3f} -> {after:.3f} in {steps} steps")
    console.print(f"Frozen tensors that are bit-identical: {unchanged} of {len(frozen)}")
    return 0 if after < before and unchanged == len(frozen) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except optfactory.ConfigError as error:
        sys.exit(str(error))
