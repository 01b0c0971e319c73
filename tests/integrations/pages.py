"""The code in a page of the manual, for a test that runs it in an environment of its own."""

import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs" / "trainers"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (FOLDER / page).read_text(), re.MULTILINE | re.DOTALL)


def save_files(page):
    """Into the current folder, each block that starts with a file's name in a comment."""
    for code in blocks(page, r"\w+"):
        if name := re.match(r"# (\S+\.\w+)\n", code):
            Path(name[1]).write_text(code)
