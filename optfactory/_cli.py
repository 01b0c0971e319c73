"""The `optfactory` command. Each subcommand imports torch itself, so that help is instant."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from optfactory._problems import ConfigError, Place, Problems, count, printable, quoted

if TYPE_CHECKING:
    from torch import nn

    from optfactory._explain.plan import Plan
    from optfactory._source.nodes import Node
    from optfactory._spec.algorithm import Algorithm

_MODEL_HELP = (
    "a Hugging Face name or folder (only its config is read), timm:NAME, torchtitan:MODEL/FLAVOR, or "
    "package.module:factory"
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse takes one run of positional arguments, and overrides may follow the options too.
    args, rest = parser.parse_known_args(argv)
    if rest and (args.run not in (_explain, _diff) or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.more = [*getattr(args, "more", ()), *rest]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.run(args))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2 if args.run is _diff else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="optfactory", description="Check an optimizer config before training."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    explain = commands.add_parser("explain", help="show what a config does to a model")
    explain.add_argument("config", metavar="CONFIG", help="a YAML or JSON file")
    explain.add_argument(
        "more",
        nargs="*",
        metavar="FILE | KEY=VALUE",
        help="further files, then overrides, later over earlier",
    )
    explain.add_argument("--model", required=True, help=_MODEL_HELP)
    explain.add_argument("--params", action="store_true", help="show which rules won and lost each parameter")
    explain.add_argument(
        "--ranks", type=_positive, metavar="N", help="also show the memory of one of N fully sharded ranks"
    )
    explain.add_argument("--json", action="store_true", help="print the whole plan as JSON")
    explain.add_argument(
        "--plot",
        metavar="FILE",
        help="save the rates and curves over the run as a picture (needs matplotlib)",
    )
    explain.add_argument("--strict", action="store_true", help="exit with 1 if there are warnings")
    explain.set_defaults(run=_explain)

    diff = commands.add_parser(
        "diff",
        help="show what changes between two configs",
        epilog="It exits with 0 if nothing changes, 1 if anything does, and 2 on an error.",
    )
    diff.add_argument("before", metavar="A", help="a YAML or JSON file")
    diff.add_argument("after", metavar="B", help="another")
    diff.add_argument(
        "more", nargs="*", metavar="FILE | KEY=VALUE", help="further files and overrides, for both"
    )
    diff.add_argument("--model", required=True, help=_MODEL_HELP)
    diff.set_defaults(run=_diff)

    inspect = commands.add_parser("inspect", help="show a model's names, roles and depth")
    inspect.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    inspect.set_defaults(run=_inspect)

    for command in (explain, diff, inspect):
        add = command.add_argument_group("the model that will be trained").add_argument
        add(
            "--task",
            "--class",
            dest="task",
            help="a transformers task, such as sequence-classification, or a class",
        )
        add(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="change its config, as in num_labels=3",
        )
        add(
            "--adapter",
            help="a PEFT config: a JSON or YAML file, or an adapter's folder or Hugging Face name",
        )
        add("--trust-remote-code", action="store_true", help="let a hub model run its own code")

    commands.add_parser("list", help="show the optimizers and their arguments").set_defaults(run=_list)
    commands.add_parser("schema", help="print a JSON Schema of the config, for editors").set_defaults(
        run=_schema
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"a whole number above 0 is needed, not {quoted(text)}")
    return int(text)


def _explain(args: argparse.Namespace) -> int:
    block, problems = _load_block([args.config, *args.more])

    # Only now, so that a file that cannot be read is reported at once.
    from rich.console import Console

    from optfactory._api import plan_block
    from optfactory._explain.drawing import for_terminal
    from optfactory._explain.report import memory_section
    from optfactory._runtime.runtime import Runtime

    with redirect_stdout(sys.stderr):  # What a model prints must not end up in the JSON.
        plan = plan_block(_load_model(args), block, problems, Runtime())
    if args.plot:
        _save_plot(plan, args.plot)
    if args.json:
        of_a_rank = {"memory_of_a_rank": plan._memory(args.ranks).plain()} if args.ranks else {}
        print(json.dumps(plan.to_dict() | of_a_rank, indent=2))
    else:
        Console().print(plan.__rich__(with_params=args.params))
        if args.ranks:
            Console().print("", for_terminal([memory_section(plan._memory(args.ranks))]))
    if args.strict and plan.warnings:
        raise ConfigError(f"--strict: the plan has {count(len(plan.warnings), 'warning')}.")
    return 0


def _diff(args: argparse.Namespace) -> int:
    blocks = [_load_block([config, *args.more]) for config in (args.before, args.after)]

    from optfactory._api import plan_block
    from optfactory._explain import snapshot
    from optfactory._runtime.runtime import Runtime

    with redirect_stdout(sys.stderr):
        model = _load_model(args)
        before, after = (plan_block(model, block, problems, Runtime()) for block, problems in blocks)
    changes = list(snapshot.changes(snapshot.of(before), snapshot.of(after), same_torch=True))
    changes += snapshot.changes_of_the_model(before, after)
    for warning in dict.fromkeys((*before.warnings, *after.warnings)):
        print(warning, file=sys.stderr)
    for change in changes:
        print(printable(change))
    return 1 if changes else 0


def _load_block(words: Sequence[str]) -> tuple[Node, Problems]:
    """From a file, and then further files and overrides."""
    from optfactory._source.layering import load_block
    from optfactory._spec.keys import known_keys

    def find_algorithm(name: str, place: Place) -> Algorithm:
        from optfactory._algorithms import catalog

        return catalog.find_algorithm(name, place)

    overrides = [word for word in words[1:] if _is_override(word)]
    files = [words[0], *(word for word in words[1:] if not _is_override(word))]
    problems = Problems()
    return load_block(files, overrides, known_keys(find_algorithm), problems), problems


def _inspect(args: argparse.Namespace) -> int:
    from rich.console import Console

    from optfactory._explain.drawing import for_terminal
    from optfactory._explain.inspection import inspect_sections
    from optfactory._model.inventory import take_inventory

    with redirect_stdout(sys.stderr):
        inventory, _ = take_inventory(_load_model(args))
    Console().print(for_terminal(inspect_sections(inventory)))
    return 0


def _load_model(args: argparse.Namespace) -> nn.Module:
    from optfactory._model.loading import load_model
    from optfactory._source.reading import read_file, read_value

    settings = {}
    for change in args.set:
        place, (key, equals, text) = Place(f"--set {quoted(change)}"), change.partition("=")
        if not equals or not key.strip():
            raise place.error("a change is key=value, such as num_labels=3.")
        settings[key.strip()] = read_value(text, place).plain()
    adapter = (
        read_file(args.adapter).plain() if args.adapter and os.path.isfile(args.adapter) else args.adapter
    )
    return load_model(
        args.model,
        trust_remote_code=args.trust_remote_code,
        task=args.task,
        settings=settings,
        adapter=adapter,
    )


def _save_plot(plan: Plan, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Place("--plot").error("this needs matplotlib.", "Install optfactory[plot].") from None
    figure = Figure(layout="constrained")
    plan._plot(figure)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise Place("--plot").error(
            f"{path} cannot be written: {getattr(error, 'strerror', None) or error}."
        ) from None


def _is_override(word: str) -> bool:
    return "=" in word and not (re.search(r"\.(ya?ml|json)$", word) and os.path.isfile(word))


def _list(args: argparse.Namespace) -> int:
    from rich.console import Console

    from optfactory._explain.drawing import Section, for_terminal
    from optfactory._explain.report import spell

    def section(algorithm: Algorithm) -> Section:
        arguments = (
            f"{key}={'(required)' if argument.required else spell(argument.default)}"
            for key, argument in algorithm.arguments.items()
        )
        return Section(algorithm.name, lines=tuple(filter(None, (algorithm.summary, " ".join(arguments)))))

    Console().print(for_terminal(map(section, _algorithms())))
    return 0


def _schema(args: argparse.Namespace) -> int:
    from optfactory._algorithms.registry import FIRST_IN_TORCH
    from optfactory._spec.schema import make_schema

    # The editor's machine may have an older torch than the one that trains.
    print(json.dumps(make_schema(_algorithms(), FIRST_IN_TORCH), indent=2))
    return 0


def _algorithms() -> list[Algorithm]:
    """All that can be loaded. A broken plug-in is reported, and hides none of the others."""
    from optfactory._algorithms.catalog import find_algorithm
    from optfactory._algorithms.registry import list_optimizers
    from optfactory._algorithms.transformers_names import SHORT_NAMES

    problems, algorithms = Problems(), []
    for name in sorted({*list_optimizers(), *SHORT_NAMES}):
        with problems.collecting():
            algorithm = find_algorithm(name, Place(name))
            algorithms.append(algorithm.on_our_kernels or algorithm)
    for error in problems.errors:
        print(error, file=sys.stderr)
    return algorithms
