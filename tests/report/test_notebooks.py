import base64
import io
import json
import re
import subprocess
import sys
from html import escape
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from workbench.cli import main
from workbench.redaction import redact_text

TUTORIALS = sorted((Path(__file__).resolve().parents[2] / "notebooks").glob("*.ipynb"))
CONCLUSION = {"tags": ["conclusion"]}


def write(path, *cells):
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


def page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def report(*words):
    return main(["report", *map(str, words)])


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_was_run_from_top_to_bottom_and_names_nobody(path):
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    texts = [output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs]
    assert [text for text in texts if redact_text(text) != text] == []
    assert cells[0].source.startswith("# ")
    assert any(cell.outputs for cell in code if "conclusion" in cell.metadata.get("tags", ()))


def test_notebooks_are_run_and_a_failure_costs_only_the_rest_of_its_own(tmp_path, capsys):
    stale = new_code_cell("1", outputs=[new_output("stream", text="from last year")], metadata=CONCLUSION)
    first_run = "import logging; logging.getLogger('workbench.kernels.cpu').warning('Compiling'); print('so far')"
    write(tmp_path / "1.ipynb", new_code_cell(first_run), new_code_cell("1 / 0"), stale)
    good = write(
        tmp_path / "2 #.ipynb",
        new_markdown_cell("# Is 6 < 7?"),
        new_code_cell(f"import pathlib, sys\nassert sys.executable == {sys.executable!r}\nprint(pathlib.Path.home())"),
        new_code_cell("print(6 * 7, pathlib.Path('1.ipynb').exists())", metadata=CONCLUSION),
    )
    before, out = good.read_bytes(), tmp_path / "out"
    assert report(tmp_path, "-o", out) == 1 and "1.ipynb stopped: ZeroDivisionError" in capsys.readouterr().err
    index, first, second = (page(out / name) for name in ("index.html", "1.html", "2 #.html"))
    assert [(a.text, a["href"]) for a in index.select("h2 a")] == [("1. 1", "1.html"), ("2. Is 6 < 7?", "2%20%23.html")]
    assert "42 True" in index.text and "ZeroDivisionError" in index.select_one(".note").text
    assert first.select_one(".output").text == "so far\n" and "last year" not in first.text + index.text
    assert first.select_one(".turn a")["href"] == "2%20%23.html" and second.select_one(".turn a")["href"] == "1.html"
    assert second.select_one(".output").text == "~\n" and len(second.select("details.code")) == 2
    assert good.read_bytes() == before


def test_printed_lines_keep_their_place_among_the_displays(tmp_path):
    code = "print('a', flush=True); print('b'); display(1); print('c')"
    assert report(write(tmp_path / "a.ipynb", new_code_cell(code)), "-o", tmp_path) == 0
    assert [pre.text for pre in page(tmp_path / "a.html").select(".output pre")] == ["a\nb\n", "1", "c\n"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_the_run_and_its_kernel_quietly(tmp_path):
    interrupt = "import os, signal, time\nos.kill(os.getppid(), signal.SIGINT)\ntime.sleep(600)"
    write(tmp_path / "a.ipynb", new_code_cell(interrupt))
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import workbench.__main__"
    # The kernel shares the pipes, so this returns only once it has gone too.
    ended = subprocess.run([sys.executable, "-c", start, "report", "."], cwd=tmp_path, capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (130, b"running a.ipynb\n")


def test_a_page_needs_no_network_and_runs_no_script(tmp_path):
    Figure((1, 1)).savefig(picture := io.BytesIO(), format="png")
    (tmp_path / "local.png").write_bytes(picture.getvalue())
    outputs = [
        new_output("display_data", {"image/png": base64.b64encode(picture.getvalue()).decode()}),
        new_output("display_data", {"text/html": "<b>bold</b><script src='https://example.invalid/a.js'></script>"}),
        new_output("stream", text="10%\r100%\n<i>\x1b[1mplain\x1b[0m</i>"),
    ]
    text = (
        "Inline $a_1 < b_2$, broken $\\frac{$ and\n\n$$\\frac{x}{2}$$\n\n"
        "![far](https://example.invalid/a.png) ![near](local.png) [next](b.ipynb) [manual](../docs/a.md)"
    )
    notebook = write(tmp_path / "a.ipynb", new_markdown_cell(text), new_code_cell("'<u>'", outputs=outputs))
    assert report(notebook, "--no-run", "-o", tmp_path) == 0
    html = page(tmp_path / "a.html")
    assert "default-src 'none'" in str(html.head) and not html.select("script, link, i, u")
    assert [image["src"][:22] for image in html.select("img")] == ["data:image/png;base64,"] * 2
    assert len(html.select("math msub")) == 2 and html.select("math[display=block] mfrac")
    assert [a["href"] for a in html.select("main a")] == ["b.html"] and "manual" in html.text
    assert html.select_one(".output pre").text == "100%\n<i>plain</i>" and html.b.text == "bold"
    assert "saved" in html.select_one(".note").text


@pytest.mark.parametrize("directory", ["/mnt/c/Users/Bob O'Neil/", "/nfs/home/Bob/", "\\\\nas\\share\\Bob Neil\\"])
def test_no_part_of_a_page_keeps_a_directory(tmp_path, directory):
    path = f"{directory}m.gguf"
    table = f'<!-- {path} --><table><tr><td title="{escape(path)}">{escape(path)}</td></tr></table>'
    svg = f"<svg><!-- {escape(path)} --><text>{escape(path)}</text></svg>"
    outputs = [
        new_output("stream", text=json.dumps({"model": path})),
        new_output("error", ename="E", evalue="", traceback=[f"File \x1b[32m{path}:3\x1b[0m"]),
        new_output("display_data", {"text/html": table}),
        new_output("display_data", {"text/markdown": f"Loaded {path}"}),
        new_output("display_data", {"image/svg+xml": svg}),
    ]
    cells = [new_markdown_cell(f"# On {path}\n![{path}](x.png)"), new_code_cell(f"load({path!r})", outputs=outputs)]
    assert report(write(tmp_path / "a.ipynb", *cells), "--no-run", "-o", tmp_path) == 0
    html = page(tmp_path / "a.html")
    figure = base64.b64decode(html.img.extract()["src"].partition(",")[2]).decode()
    assert figure == "<svg><!-- m.gguf --><text>m.gguf</text></svg>"
    assert html.main.text.count("m.gguf") == 7
    assert not re.search("Bob|Neil", str(html) + str(page(tmp_path / "index.html")))


def test_figure_text_is_redacted_before_it_is_drawn(tmp_path):
    code = "import matplotlib.pyplot as plt\nplt.plot([1], label={0!r})\nplt.legend()\nplt.title({0!r});"
    cells = [new_code_cell(code.format(text)) for text in ("/nfs/home/carol/m.gguf", "m.gguf")]
    assert report(write(tmp_path / "a.ipynb", *cells), "-o", tmp_path) == 0
    redacted, expected = page(tmp_path / "a.html").select("img")
    assert redacted["src"] == expected["src"]


@pytest.mark.parametrize("content", ["", "[]", '{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{}]}'])
def test_a_damaged_notebook_is_named_before_any_is_run(tmp_path, capsys, content):
    write(tmp_path / "a.ipynb", new_code_cell("1"))
    (tmp_path / "b.ipynb").write_text(content)
    assert report(tmp_path, "-o", tmp_path / "out") == 1 and not (tmp_path / "out").exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert "b.ipynb" in line


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "latex2mathml", None)
    assert report("-o", tmp_path) == 1 and "gguf-workbench[notebooks]" in capsys.readouterr().err


def test_the_tutorials_are_written_out_and_edits_are_kept(tmp_path, capsys):
    edited = tmp_path / TUTORIALS[0].name
    edited.write_text("mine")
    assert main(["notebooks", str(tmp_path)]) == 0 and edited.name in capsys.readouterr().err
    assert edited.read_text() == "mine"
    assert [(tmp_path / path.name).read_bytes() for path in TUTORIALS[1:]] == [p.read_bytes() for p in TUTORIALS[1:]]


def test_with_no_file_named_the_tutorials_are_exported(tmp_path):
    assert report("--no-run", "-o", tmp_path) == 0
    assert [a["href"] for a in page(tmp_path / "index.html").select("h2 a")] == [f"{p.stem}.html" for p in TUTORIALS]
    prose = [cell for html in tmp_path.iterdir() for cell in page(html).select(".text")]
    assert any(cell.math for cell in prose) and not [cell for cell in prose if "\\frac" in cell.text]


def test_path_that_highlighting_splits_is_redacted(tmp_path):
    spans = "".join(f"<span>{token}</span>" for token in ("ls ", "/", "home", "/", "bob", "/", "m.gguf"))
    output = new_output("display_data", {"text/html": f"<pre>{spans}</pre>"})
    assert report(write(tmp_path / "a.ipynb", new_code_cell("x", outputs=[output])), "--no-run", "-o", tmp_path) == 0
    assert page(tmp_path / "a.html").select_one(".output pre").text == "ls m.gguf"
