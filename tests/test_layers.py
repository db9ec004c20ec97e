"""Imports point one way, and the package starts light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports_by_part():
    """Which of the package's top-level parts each one imports."""
    needs = {}
    for path in [*(ROOT / "workbench").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]:
        part = path.relative_to(ROOT).with_suffix("").parts[path.is_relative_to(ROOT / "workbench")]
        modules = (
            node.module or "" for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
        )
        needs.setdefault(part, set()).update(
            {name.split(".")[1] for name in modules if name.startswith("workbench.")} - {part}
        )
    return needs


def test_no_two_parts_need_each_other():
    needs = imports_by_part()
    order = list(TopologicalSorter(needs).static_order())
    spine = ["formats", "models", "graph", "backends", "engine", "bench", "cli"]
    assert sorted(spine, key=order.index) == spine


def test_importing_the_package_imports_no_library():
    code = "import sys, workbench; print([m for m in ('numpy', 'numba', 'pandas', 'matplotlib') if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
