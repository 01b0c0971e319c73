"""Import what a config names by its path."""

from __future__ import annotations

import pkgutil
import re
from typing import Any

from optfactory._problems import Place, quoted

PATH = r"\w+([.:]\w+)+"


def import_path(path: str, place: Place) -> Any:
    if "__main__" in re.split("[.:]", path)[1:]:
        raise place.error(f"{quoted(path)} leads through a program's __main__, which importing would run.")
    try:
        return pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:  # Importing runs the module, which may raise anything.
        raise place.error(f"{quoted(path)} cannot be imported: {error}.") from error
