import json

import pytest
from bs4 import BeautifulSoup

from workbench.cli import main

NAME = "<img src=x onerror=alert(1)>"


def results(path, speed, **more):
    common = {"model_type": NAME, "host": "annsbox", "engine": "/home/ann/llama.cpp", "n_samples": 5, "stddev_ts": 1}
    rows = [
        common
        | {"n_prompt": 8 - n_gen, "n_gen": n_gen, "n_threads": n, "avg_ts": speed * n, "<b>": f"<i>{n_gen}"}
        | more
        for n in (1, 2)
        for n_gen in (0, 8)
    ]
    path.write_text(json.dumps(rows))
    return str(path)


def test_files_become_one_page_where_their_text_stays_text(tmp_path):
    files = [results(tmp_path / "a.json", 100), results(tmp_path / "b&.json", 50)]
    files.append(results(tmp_path / "c.json", 50, n_threads=7, host="other"))
    assert main(["report", *files, "-o", str(tmp_path / "page.html")]) == 0
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    page = BeautifulSoup(text, "html.parser")
    assert [image["src"][:22] for image in page.select("img")] == ["data:image/png;base64,"] * 6
    assert NAME in page.text and not page.select("script, b, i")
    assert "annsbox" not in text and "/home/ann" not in text and "llama.cpp" in text
    first, _, _, slower, unlike = page.select("section")
    assert "200" in first.table.text and "b&.json against a.json" in slower.text and "4 slower" in slower.text
    assert "differ in n_threads" in unlike.text


@pytest.mark.parametrize("directory", ["/mnt/c/Users/Bob Smith/", "/c/Users/Bob/", "Bob Smith/", "D:\\Bob; x\\"])
def test_page_keeps_file_names_and_no_directory(tmp_path, directory):
    files = []
    for name in ("Bob before", "Bob after"):
        (tmp_path / name).mkdir()
        path = tmp_path / name / "runs.json"
        results(path, 100, model_filename=f"{directory}a/m.gguf")
        rows = json.loads(path.read_text())
        rows += [row | {"model_filename": f"{directory}b/m.gguf", "avg_ts": 7} for row in rows]
        path.write_text(json.dumps(rows))
        files.append(str(path))
    assert main(["report", *files, "-o", str(tmp_path)]) == 0
    page = BeautifulSoup((tmp_path / "report.html").read_text(encoding="utf-8"), "html.parser")
    for image in page.select("img"):
        del image["src"]
    first, _, comparison = page.select("section")
    assert "Bob" not in str(page)
    assert {"m.gguf #1", "m.gguf #2"} <= {cell.text for cell in first.select("td")}
    assert comparison.h2.text == "runs.json #2 against runs.json #1"
    assert "8 cannot tell" in comparison.text


def test_every_shared_sample_is_drawn(shared, tmp_path):
    files = [path for path in (shared / "samples/bench").glob("*bench*") if "then-utf16" not in path.name]
    assert main(["report", *map(str, files), "-o", str(tmp_path)]) == 0
    sections = BeautifulSoup((tmp_path / "report.html").read_text(encoding="utf-8"), "html.parser").select("section")
    assert sum(bool(section.img and section.table) for section in sections) == len(files)


@pytest.mark.parametrize("words", [["-o", "a.json"], ["x.ipynb"], ["missing.md"]])
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, capsys, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    results(tmp_path / "a.json", 100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["report", "a.json", *words]) == 1 and len(capsys.readouterr().err.splitlines()) == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Bob Smith/models/m.GGUF", "m.GGUF"),
        ("Bob Smith/models/ggml-model.bin", "ggml-model.bin"),
        ("owner/repo:m.gguf", "owner/repo:m.gguf"),
    ],
)
def test_model_cell_is_a_file_name_or_a_whole_repository_name(tmp_path, model, expected):
    rows = [{"model_filename": name, "n_prompt": 512, "n_gen": 0, "avg_ts": 10} for name in (model, "other.gguf")]
    (tmp_path / "runs.json").write_text(json.dumps(rows))
    assert main(["report", str(tmp_path / "runs.json"), "-o", str(tmp_path)]) == 0
    assert f"<td>{expected}</td>" in (tmp_path / "report.html").read_text()
