"""Imports go one way, and the pure layers need no torch."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import optfactory

PACKAGE = Path(optfactory.__file__).parent

# Each part may import only from those before it.
ORDER = [
    "_problems",
    "_torch_private",
    "_model",
    "_source",
    "_spec",
    "_timeline",
    "_plan",
    "_runtime",
    "optim",
    "_algorithms",
    "_explain",
    "_setup",
    "_checkpoint",
    "_controls",
    "_audits",
    "_driver",
    "_pickles",
    "_api",
    "testing",
    "integrations",
    "_cli",
    "__main__",
    "__init__",
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for segments in ((base + alias.name).split(".") for alias in node.names):
                if segments[0] == "optfactory":
                    yield segments[1] if segments[1:] and segments[1] in ORDER else "__init__"


def test_imports_go_one_way():
    """`_problems` takes the two public exceptions from the package, whose other names load on first use."""
    backwards = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if ORDER.index(part) > ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        if (path.name, part) != ("_problems.py", "__init__")
    ]
    assert backwards == []


PURE = """
import sys, types
from optfactory._spec.algorithm import Algorithm, Argument
from optfactory._spec.values import number
from optfactory._source.layering import load_block
from optfactory._spec.keys import known_keys
from optfactory._spec.parse import parse_block
from optfactory._model.info import Block, Inventory, ParamInfo
from optfactory._plan.planner import decide
from optfactory._problems import Problems

arguments = {"lr": Argument(number(0), 1.0)}
traits = types.SimpleNamespace(decay=None, takes_several_rates=True)
algorithm = Algorithm("any", None, "", arguments, lambda *_: frozenset(arguments), lambda *_: traits)
none = frozenset()
params = [ParamInfo((f"h.{i}.w",), (2,), "float32", True, True, none, none, none, (Block("h", i, ""),)) for i in (0, 1)]
problems = Problems()
keys = known_keys(lambda *_: algorithm)
block = load_block([{"name": "any", "layer_decay": 0.5}], ["disable_grad.layers=0"], keys, problems)
decisions = decide(parse_block(block, lambda *_: algorithm, problems), Inventory(tuple(params), {"h": 2}), problems)
print([group.options["lr"] for group in decisions.groups], decisions.stages[0].trainable, "torch" in sys.modules)
"""


def test_parsing_and_planning_import_no_torch():
    result = subprocess.run([sys.executable, "-c", PURE], capture_output=True, text=True, check=True)
    assert result.stdout == "[0.25, 0.5] {1} False\n"


def files_with(pattern):
    paths = sorted(PACKAGE.rglob("*.py"))
    return [
        str(path.relative_to(PACKAGE))
        for path in paths
        if re.search(pattern, path.read_text(encoding="utf-8"))
    ]


def test_adapters_import_one_module_of_ours():
    outside = [
        path for path in files_with(r"(from|import) optfactory(?!\.integrations)") if "integrations" in path
    ]
    assert outside == ["integrations/_adapter.py"]


def test_one_module_scans_the_heap_or_the_stack():
    """`_problems` only finds the line at which to point a warning."""
    assert files_with(r"gc\.get_|_getframe|currentframe|inspect\.stack") == [
        "_problems.py",
        "_runtime/discovery.py",
    ]


def test_the_manual_lists_the_parts_in_their_order():
    table = (PACKAGE.parent / "docs" / "architecture.md").read_text().partition("## ")[0]
    rows = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    assert re.findall(r"\w+", " ".join(rows)) == ORDER[:-2]


def test_the_source_of_every_public_class_can_be_read():
    public = [getattr(module, name) for module in (optfactory, optfactory.optim) for name in module.__all__]
    for cls in [*filter(inspect.isclass, public), optfactory.optim.MixedOptimizer]:
        assert inspect.getsource(cls).startswith(f"class {cls.__name__}")
