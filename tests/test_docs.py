"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", re.sub(r"(?s)```.*?```|`.*?`", "", text)):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile(example, page.name, "exec"), namespace)
