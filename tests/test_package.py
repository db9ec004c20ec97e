"""What an install gets: every folder of code, every library that it imports, and every public name."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import workbench as wb

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SOURCES = [*(ROOT / "workbench").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]


def test_every_folder_of_code_is_packaged():
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    needed = {re.sub("^kernels", "workbench.kernels", folder) for folder in folders}
    assert needed <= set(PYPROJECT["tool"]["setuptools"]["packages"])


def test_the_dependencies_are_what_the_code_imports():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    on_a_gpu, judge = {"cuda", "cupy", "torch"}, "llama_cpp"
    libraries = {module.split(".")[0] for module in modules} - {*sys.stdlib_module_names, "workbench", judge, *on_a_gpu}
    providers = packages_distributions()
    imported = {providers[library][0].lower().replace("_", "-") for library in libraries}

    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    base, optional = (
        {re.match(r"[\w-]+", line)[0] for line in lines}
        for lines in (project["dependencies"], extras["notebooks"] + extras["dask"])
    )
    assert imported - optional == base


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert "Context" in dir(wb)
    for name in dir(wb):
        assert getattr(wb, name)
        assert f"`{name}`" in manual
