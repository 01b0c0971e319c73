"""The manual's examples run, and its links and tables agree with the code.

A page's blocks run top to bottom in a scratch folder. A YAML block that starts with a file's name in a comment is
saved under that name, and any other is planned for a small model. A comment above a block can say more:

    <!-- from examples/NAME.py -->   it is quoted from that file, which has its own test
    <!-- given model, loader -->     it uses these names, which the reader has and `Given` stands in for
    <!-- fails -->                   its command exits with 1
    <!-- prints -->                  it is the output of the block before it, with `...` for what is left out

Blocks with any other comment extend the package, in `test_extending.py`.
"""

import ast
import doctest
import importlib
import inspect
import io
import re
import shlex
import shutil
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType

import pytest
import torch
import yaml

import optfactory
from optfactory._cli import main
from optfactory._spec.keys import BLOCK_KEYS, FREEZING_KEYS, RULE_KEYS, STAGE_KEYS
from optfactory._spec.selectors import SELECTOR_KEYS
from tests.models import Decoder

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Given:
    """What a reader brings to an example: a small DistilBERT classifier, and data for it."""

    @staticmethod
    def new_model():
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        config = DistilBertConfig(vocab_size=16, dim=8, hidden_dim=16, n_heads=2, n_layers=4)
        return DistilBertForSequenceClassification(config)

    @property
    def model(self):
        return self.new_model()

    @property
    def dataset(self):
        return [{"input_ids": torch.tensor([1, 2 + row, 3]), "labels": row % 2} for row in range(12)]

    @property
    def loader(self):
        return torch.utils.data.DataLoader(self.dataset, batch_size=2)

    @property
    def trainer(self):
        from transformers import Trainer, TrainingArguments

        return Trainer(self.model, TrainingArguments("out", report_to="none"), train_dataset=self.dataset)


def name_of(page):
    return str(page.relative_to(ROOT))


def with_marks(page):
    code = "".join(code for note, _, code in BLOCK.findall(page.read_text()) if not note.startswith("from "))
    if "from composer" in code:
        return pytest.param(page, marks=pytest.mark.composer)
    is_slow = "from_pretrained" in code or "from lightning" in code
    return pytest.param(page, marks=[pytest.mark.sweep] if is_slow else [])


def is_quoted_from(code, path):
    lines, length = path.read_text().splitlines(keepends=True), code.count("\n")
    return any(textwrap.dedent("".join(lines[at : at + length])) == code for at in range(len(lines)))


def assert_printed(shown, output, masks_losses):
    if masks_losses:  # Dropout and the order of sums differ between releases of torch.
        shown = re.sub(r"loss \d\.\d+", "loss ...", shown)
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    assert re.search(pattern, " ".join(output.split())), output


def run_commands(code):
    lines = re.findall(r"^optfactory (.*)", code.replace("\\\n", ""), re.MULTILINE)
    return [main(shlex.split(line, comments=True)) for line in lines]


def run_block(language, code, given, module):
    if language == "python":
        vars(module).update({name: getattr(Given(), name) for name in given})
        exec(code, vars(module))
        if "trainer" in given:
            module.trainer.train()
            assert "param_names" in module.trainer.optimizer.param_groups[0]
    elif language == "yaml" and (file := re.match(r"# (\S+\.yaml)\n", code)):
        Path(file[1]).write_text(code)
    elif language == "yaml" and (block := yaml.safe_load(code)).keys() & BLOCK_KEYS.keys():
        assert optfactory.plan_optimizer(Decoder(), {"name": "adamw"} | block).warnings == ()
    elif language == "sh":
        assert not any(run_commands(code))


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("COLUMNS", "160")


@pytest.mark.parametrize("page", [*map(with_marks, PAGES)], ids=name_of)
@pytest.mark.usefixtures("scratch_folder")
def test_examples_run(page, monkeypatch):
    shutil.copytree(ROOT / "yamls", "yamls")
    module, printed = ModuleType("manual"), io.StringIO()
    monkeypatch.setitem(sys.modules, "manual", module)
    for note, language, code in BLOCK.findall(page.read_text()):
        if note.startswith("from "):
            assert is_quoted_from(code, ROOT / note.removeprefix("from "))
        elif note.startswith("prints"):
            assert_printed(code, printed.getvalue(), masks_losses="losses" in note)
        elif note == "fails":
            with redirect_stderr(printed := io.StringIO()):
                assert run_commands(code) == [1]
        elif not note or note.startswith("given "):
            with redirect_stdout(printed := io.StringIO()):
                run_block(language, code, re.findall(r"\w+", note)[1:], module)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize(
    ("heading", "keys", "put_in_block"),
    [
        ("The block", {*BLOCK_KEYS, "lr"}, lambda example: example),
        ("Selectors", {*SELECTOR_KEYS}, lambda example: {"disable_grad": {"ndim": "1-2"} | example}),
        (
            "Rules",
            RULE_KEYS.keys() - SELECTOR_KEYS.keys(),
            lambda example: {"param_groups": [{"role": "matrix"} | example]},
        ),
        (
            "Stages",
            STAGE_KEYS.keys() - FREEZING_KEYS.keys(),
            lambda example: {"stages": [{"steps": 5, "train_only": "output"}, example]},
        ),
    ],
    ids=["block", "selector", "rule", "stage"],
)
def test_the_reference_has_one_working_example_of_each_key(heading, keys, put_in_block):
    section = (REFERENCE / "config.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    examples = [yaml.safe_load(cell) for cell in re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)]
    assert sorted(key for example in examples for key in example) == sorted(keys)
    for example in examples:
        optfactory.plan_optimizer(Decoder(), {"name": "adamw", "total_steps": 1000} | put_in_block(example))


def test_every_call_and_recipe_is_documented():
    api, recipes = ((REFERENCE / name).read_text() for name in ("api.md", "recipes.md"))
    assert [
        name for name in [*optfactory.__all__, *optfactory.testing.__all__] if f"`{name}`" not in api
    ] == []
    assert [path.name for path in (ROOT / "yamls").iterdir() if path.name not in recipes] == []


@pytest.mark.parametrize(
    "module",
    [
        "optfactory",
        "optfactory.testing",
        "optfactory.optim",
        "optfactory.integrations.transformers",
        "optfactory.integrations.lightning",
        pytest.param("optfactory.integrations.composer", marks=pytest.mark.composer),
    ],
)
@pytest.mark.usefixtures("scratch_folder")
def test_public_docstrings_name_their_arguments_and_their_examples_run(module):
    module = importlib.import_module(module)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name in [*module.__all__, *(["MixedOptimizer"] if module is optfactory.optim else [])]:
        public = getattr(module, name)
        text = inspect.cleandoc(public.__doc__)
        result = runner.run(doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0))
        assert result.attempted, f"{name} has no example"
        assert not result.failed
        if name not in ("ConfigError", "ConfigWarning", "Plan", "plan_optimizer"):
            arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
            assert {*re.findall(r"^    \*?(\w+):", arguments, re.MULTILINE)} == {
                *inspect.signature(public).parameters
            }


def strings_in(*nodes):
    found = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Constant))
    return "\n".join(part.value for part in found if isinstance(part.value, str))


def warnings_in(module):
    """The line and the wording of each `warn(...)` and `Finding(...)`.

    The wording is the strings in the call, and in what its function assigns to the variables that it uses. For a
    message that is put together elsewhere, it is all strings in the module.
    """
    for function in ast.walk(module):
        if not isinstance(function, ast.FunctionDef):
            continue
        assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
        for call in ast.walk(function):
            if isinstance(call, ast.Call) and re.search(r"\b(warn|Finding)$", ast.unparse(call.func)):
                used = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
                if not used & {"warning"}:  # That passes on one which was collected earlier.
                    words = strings_in(call, *(a for a in assignments if ast.unparse(a.targets[0]) in used))
                    yield call.lineno, words if " " in words else strings_in(module)


def test_the_page_of_warnings_agrees_with_the_source():
    cells = re.findall(r'^\| (".*?") \|', (REFERENCE / "warnings.md").read_text(), re.MULTILINE)
    phrases = re.findall(r'"(.*?)"', " ".join(cells))
    modules = {path: ast.parse(path.read_text()) for path in (ROOT / "optfactory").rglob("*.py")}
    source = strings_in(*modules.values())
    assert [phrase for phrase in phrases if phrase not in source] == []
    unlisted = [
        f"{name_of(path)}:{line}"
        for path, module in modules.items()
        if path.name not in ("_problems.py", "auditor.py")  # These only issue what others have worded.
        for line, words in warnings_in(module)
        if not any(phrase in words for phrase in phrases)
    ]
    assert unlisted == []
