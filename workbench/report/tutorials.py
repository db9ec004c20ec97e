"""The notebooks that come with the package."""

import logging
from importlib.resources import files
from pathlib import Path

from workbench.report.files import write_output

log = logging.getLogger(__name__)


def write_tutorials(folder: Path) -> list[Path]:
    """Copy them into `folder`. A file that is already there is never touched."""
    folder.mkdir(parents=True, exist_ok=True)
    tutorials = [file for file in (files("workbench") / "notebooks").iterdir() if file.name.endswith(".ipynb")]
    for tutorial in tutorials:
        path, content = folder / tutorial.name, tutorial.read_bytes()
        if not path.exists():
            write_output(path, content)
        elif path.read_bytes() != content:
            log.warning("kept %s, which differs from the tutorial; delete it to get a fresh copy", path)
    return sorted(folder / tutorial.name for tutorial in tutorials)
