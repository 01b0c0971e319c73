"""Sphinx's settings for `make docs`. The source folder is the repository, so that the README is the first page.

The pages are plain Markdown, which reads as well without the site. So what only Sphinx understands is added here:
the navigation, and the API. `<!-- docstrings of MODULE -->` stands for all of a module's `__all__`, in the order in
which the page mentions them, and `<!-- docstrings of MODULE: A, B -->` for those names.
"""

import importlib
import re

from sphinx.ext.autodoc.mock import mock

project = html_title = "optfactory"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build", "tests"]  # Otherwise the search for pages goes through each environment.
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
myst_heading_anchors = 3
default_role = "code"
smartquotes_action = "D"  # Only dashes, so that a quoted message can be searched for.

autodoc_mock_imports = ["accelerate", "composer", "lightning", "torchtitan", "transformers"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False
copybutton_exclude = ".gp, .go"  # A docstring's prompts and output.

TOP_PAGES = [
    "docs/tutorial",
    "docs/how-to/index",
    "docs/trainers/index",
    "docs/reference/index",
    "docs/benchmarks",
    "docs/architecture",
    "CHANGELOG",
]


def add_navigation(app, name, source):
    """An index has the pages of its folder that it links to, in that order."""
    if name == root_doc:
        pages = TOP_PAGES
    elif name.endswith("/index"):
        pages = dict.fromkeys(re.findall(r"\]\(([\w-]+)\.md", source[0]))
    else:
        return
    source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def add_docstrings(app, name, source):
    source[0] = re.sub(r"<!-- docstrings of ([\w.]+):?(.*) -->", directives, source[0])


def directives(match):
    with mock(autodoc_mock_imports):
        module = importlib.import_module(match[1])
    names = re.findall(r"\w+", match[2]) or sorted(module.__all__, key=lambda n: match.string.find(f"`{n}`"))
    lines = []
    for name in names:
        kind = "class" if isinstance(getattr(module, name), type) else "function"
        lines.append(f".. auto{kind}:: {module.__name__}.{name}")
        if name in ("Plan", "PlannedGroup"):
            lines.append("   :members:")
    return "```{eval-rst}\n" + "\n".join(lines) + "\n```\n"


def add_start_page(app):
    yield (
        "index",
        {"title": project, "body": '<meta http-equiv="refresh" content="0; url=README.html">'},
        "page.html",
    )


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("source-read", add_docstrings)
    app.connect("html-collect-pages", add_start_page)
