"""The manual's examples run, and its links and tables agree with the code.

A page's blocks run top to bottom in a scratch folder. A YAML block that starts with a file's name in a
comment is saved under that name. A comment above a Python block can say that it is quoted from a tested
file (`<!-- from examples/NAME.py -->`). Blocks with any other comment extend the package, in `test_extending.py`.
"""

import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import yaml

import optfactory
from optfactory._cli import main
from optfactory._spec.keys import BLOCK_KEYS, RULE_KEYS, STAGE_KEYS
from optfactory.integrations._adapter import Block, RunLength, Runtime, plan
from tests.models import Decoder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def is_quoted_from(code, path):
    lines, length = path.read_text().splitlines(keepends=True), code.count("\n")
    return any(textwrap.dedent("".join(lines[at : at + length])) == code for at in range(len(lines)))


def plan_of(config):
    """A block that reads the Trainer's arguments is planned as under a Trainer."""
    if "${trainer:" not in str(config):
        return optfactory.plan_optimizer(Decoder(), config)
    from transformers import TrainingArguments

    block = Block(config, vars(TrainingArguments("out", use_cpu=True, report_to="none")))
    return plan(Decoder(), block, Runtime(read_length=lambda: RunLength(1000, 100)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "yamls", tmp_path / "yamls")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CI", raising=False)
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for note, language, code in BLOCK.findall(page.read_text()):
        if note.startswith("from "):
            assert is_quoted_from(code, ROOT / note.removeprefix("from "))
        elif language == "python" and not note:
            exec(compile(code, page.name, "exec"), vars(module))
        elif language == "yaml" and (file := re.match(r"# (\S+\.yaml)\n", code)):
            Path(file[1]).write_text(code)
        elif language == "yaml" and "name" in yaml.safe_load(code):
            assert plan_of(yaml.safe_load(code)).warnings == ()
        elif language == "sh":
            for line in re.findall(r"^optfactory (.*)", code, re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_key_call_and_recipe_is_documented():
    reference, recipes = ((ROOT / "docs" / name).read_text() for name in ("config.md", "recipes.md"))
    words = [*BLOCK_KEYS, *RULE_KEYS, *STAGE_KEYS, *optfactory.__all__]
    assert [word for word in words if f"`{word}" not in reference] == []
    assert [path.name for path in (ROOT / "yamls").iterdir() if path.name not in recipes] == []
