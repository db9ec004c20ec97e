"""workbench report: notebooks or result files as offline HTML."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from workbench.errors import BackendError, InputError
from workbench.report.tutorials import write_tutorials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", type=Path, nargs="*", metavar="FILE", help="results, notebooks or their folders (the tutorials)")
    add("-o", "--output", type=Path, help="a page for results (report.html), a folder for notebooks (reports)")
    add("--no-run", action="store_true", help="export the outputs that are saved in the notebooks")


def run(args: argparse.Namespace) -> int:
    results = [path for path in args.paths if path.suffix != ".ipynb" and not path.is_dir()]
    if not results:
        with tempfile.TemporaryDirectory() as scratch:
            notebooks = [notebook for path in args.paths for notebook in _notebooks(path)]
            return _export(notebooks or write_tutorials(Path(scratch)), args.output or Path("reports"), not args.no_run)
    if len(results) < len(args.paths):
        raise InputError(f"{results[0]} is not a notebook; report on notebooks and on result files separately")
    page = args.output or Path("report.html")
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    if page.suffix not in (".html", ".htm"):
        raise InputError(f"-o {page}: a page's name ends in .html")
    from workbench.report.results import export_results

    print(export_results(results, page))
    return 0


def _notebooks(path: Path) -> list[Path]:
    if not (found := sorted(path.glob("[!.]*.ipynb")) if path.is_dir() else [path]):
        raise InputError(f"{path}: this folder holds no notebook; `workbench notebooks DIR` writes the tutorials")
    return found


def _export(notebooks: list[Path], folder: Path, run: bool) -> int:
    if not all(map(find_spec, ("ipykernel", "latex2mathml", "nbconvert"))):
        raise BackendError("notebooks need an extra: pip install 'gguf-workbench[notebooks]'")
    from workbench.report.notebooks import export_notebooks

    failed = export_notebooks(notebooks, folder, run)
    print(folder / "index.html")
    return int(bool(failed))
