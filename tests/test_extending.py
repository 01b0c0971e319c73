"""What `docs/architecture.md` says a change costs is all that it costs: its examples work in a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import optfactory
from tests.test_docs import BLOCK, ROOT


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The report of `extended.py`, by test. One process serves them all, since starting one is slow."""
    folder = tmp_path_factory.mktemp("extended")
    package = Path(shutil.copytree(Path(optfactory.__file__).parent, folder / "optfactory"))
    for note, _, code in BLOCK.findall((ROOT / "docs" / "architecture.md").read_text()):
        if note.startswith("as "):
            (package / note.removeprefix("as ")).write_text(code)
        elif note == "in CONTROL_KEYS":
            keys = package / "_spec" / "keys.py"
            keys.write_text(
                re.sub(r"(?m)^CONTROL_KEYS.*\n", lambda line, code=code: line[0] + code, keys.read_text())
            )
    shutil.copy(Path(__file__).with_name("extended.py"), folder)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-rA",
        "--tb=short",
        "-W",
        "error::optfactory.ConfigWarning",
        "extended.py",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "name", re.findall(r"def (test_\w+)", Path(__file__).with_name("extended.py").read_text())
)
def test_in_the_extended_package(outcomes, name):
    assert f"PASSED extended.py::{name}\n" in outcomes, outcomes
