import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.cli import main


@pytest.fixture
def hub(tmp_path, cache):
    """A local stand-in for the hub, serving a folder as me/repo. The real client talks to it from another process."""

    class Hub(BaseHTTPRequestHandler):
        folder, stall = tmp_path / "repo", None

        def do_HEAD(self):
            Hub.requests.append(self.path)
            files = {p.relative_to(Hub.folder).as_posix(): p for p in Hub.folder.rglob("*") if p.is_file()}
            if self.path.startswith("/api/models/me/repo"):
                body = json.dumps({"id": "me/repo", "sha": "a" * 40, "siblings": [{"rfilename": n} for n in files]})
                body = body.encode()
            elif path := files.get(self.path.removeprefix(f"/me/repo/resolve/{'a' * 40}/")):
                body = path.read_bytes()
            else:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET" and Hub.stall and self.path.endswith(".gguf"):
                self.wfile.write(body[: len(body) // 2])
                Hub.stall()
            elif self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

        @staticmethod
        def start(name):
            script = (
                "import sys, workbench.cli as c; s = c.main(); print('huggingface_hub' in sys.modules); sys.exit(s)"
            )
            command = [sys.executable, "-c", script, "inspect", name]
            return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    Hub.folder.mkdir()
    Hub.requests, server = [], ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf"),
        "no_proxy": "127.0.0.1",
    }  # fmt: skip
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield Hub
    server.shutdown()
    server.server_close()


def test_a_split_gguf_is_downloaded_once_and_then_opens_offline(hub, split):
    (hub.folder / "Q4_K_M").mkdir()
    split(hub.folder / "Q4_K_M" / "m-Q4_K_M.gguf")
    for other in "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf":
        tiny.llama(hub.folder / other)
    assert "(3 parts)" in hub.start("me/repo").communicate()[0]
    assert not [path for path in hub.requests if "Q8_0" in path or "mmproj" in path]
    hub.requests.clear()
    out, err = hub.start("hf.co/me/repo").communicate()
    assert ("(3 parts)" in out, out.split()[-1], err, hub.requests) == (True, "False", "", [])


def test_two_processes_convert_a_sharded_repo_once(hub, checkpoint):
    hub.folder = checkpoint(shards=2)[0]
    results = [process.communicate() for process in [hub.start("me/repo:F16"), hub.start("me/repo:F16")]]
    assert all("repo-F16.gguf" in out for out, _ in results), results
    assert sum("Writing" in err for _, err in results) == 1


@pytest.mark.parametrize("source", ["hub GGUF", "hub safetensors", "local safetensors"])
def test_model_loads_when_the_cache_cannot_be_created(hub, cache, checkpoint, source):
    cache.touch()  # even root cannot write below a regular file
    if source == "hub GGUF":
        tiny.llama(hub.folder / "m.gguf")
    else:
        hub.folder = checkpoint()[0]
    process = hub.start("me/repo" if source.startswith("hub") else str(hub.folder))
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "llama" in stdout


def test_a_killed_download_leaves_no_entry(hub, cache, tmp_path):
    tiny.llama(hub.folder / "m.gguf")
    hub.stall = lambda: process.kill()
    process = hub.start("me/repo")
    assert process.communicate()[0] == ""
    assert not [*cache.rglob("*"), *(tmp_path / "hf").rglob("*.gguf")]
    hub.stall = None
    assert "m.gguf" in hub.start("me/repo").communicate()[0]


def test_an_unknown_repo_is_one_line(hub):
    err = hub.start("me/typo").communicate()[1]
    assert err.startswith("workbench: me/typo: no such local path, and the hub") and err.count("\n") == 1


@pytest.mark.parametrize(
    "name", ["m.gguf", "other/m.gguf", "models/typo", "./a/b", "/a/b", "~/a", "a/b/c", "a", "C:\\a", Path("a/b")]
)
def test_a_mistyped_path_is_not_looked_up(tmp_path, monkeypatch, name):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("workbench.models.hub.list_files")
    with pytest.raises(wb.ModelError, match="no such file or folder"):
        wb.load(name)


def test_the_type_chooses_one_file(tmp_path):
    names = [
        "m.Q4_K_M",
        "m.Q4_K_S",
        "m-bf16",
        "m-f16",
        "mmproj-f16",
        "._m-f16",
        "m-IQ4_K",
        "m-Q4_0",
        "m-Q4_0_4_4",
        "a-Q8_0",
        "b-Q8_0",
    ]
    for name in names:
        tiny.write_gguf(tmp_path / f"{name}.gguf", {}, {})
    for choice, name in {"": "m.Q4_K_M", ":F16": "m-f16", ":q4_0": "m-Q4_0", ":b-Q8_0.gguf": "b-Q8_0"}.items():
        assert wb.load(f"{tmp_path}{choice}").path.stem == name
    with pytest.raises(wb.ModelError, match=r"no file is of type Q4_K;.*m\.Q4_K_S\.gguf"):
        wb.load(f"{tmp_path}:Q4_K")
    with pytest.raises(wb.ModelError, match=r"several files fit.*: a-Q8_0\.gguf, b-Q8_0\.gguf"):
        wb.load(f"{tmp_path}:Q8_0")


def test_any_part_opens_the_whole(tmp_path, split):
    parts = split(tmp_path / "m.gguf")
    model = wb.load(parts[1])
    assert (model.name, model.path) == ("in parts", parts[0])
    assert {name: tensor.values().mean() for name, tensor in model.weights.items()} == {"a": 0, "b": 1, "c": 2}
    assert wb.load(model) is model
    assert pickle.loads(pickle.dumps(model)).paths == parts


def test_a_missing_wrong_or_renamed_part_is_named(tmp_path, split):
    first, second, third = split(tmp_path / "m.gguf")
    third.unlink()
    with pytest.raises(wb.ModelError, match=r"m-00003-of-00003\.gguf: this part .* is missing"):
        wb.load(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(wb.ModelError, match="not part 3"):
        wb.load(first)
    with pytest.raises(wb.ModelError, match="one of 3 parts"):
        wb.load(first.rename(tmp_path / "renamed.gguf"))


def test_the_summary_keeps_text_as_text_and_hides_the_folder(tmp_path):
    keys = {"general.name": "<script>\x1b[2J", "new.attention.head_count": [4, 8, 4]}
    model = wb.load(tiny.write_gguf(tmp_path / "m.gguf", keys, {}, architecture="new"))
    assert "&lt;script&gt;" in model._repr_html_()
    assert "4 or 8" in str(model)
    for shown in model._repr_html_(), str(model), repr(model):
        assert "\x1b" not in shown and str(tmp_path) not in shown
    assert model.tensors.empty


def test_the_summary_states_what_untuned_types_cost(tmp_path):
    tensors = {
        name: (np.zeros((4, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        for name in ("Q4_K", "IQ2_XXS", "Q8_K")
        for kind in [gguf.GGMLQuantizationType[name]]
    }
    summary = wb.load(tiny.write_gguf(tmp_path / "m.gguf", {}, tensors)).summary()
    assert summary["in memory"] == "3.792 kB, 1.784 kB more than on disk: IQ2_XXS held as F16"  # 4 × (512 - 66)
    assert summary["types that cannot run"] == "Q8_K"
    assert "in memory" not in wb.load(tiny.llama(tmp_path / "tuned.gguf", "Q8_0")).summary()


def test_tensors_and_inspect(tmp_path, capsys):
    path = tiny.llama(tmp_path / "m.gguf", "Q8_0")
    row = wb.load(path).tensors.set_index("name").loc["blk.1.ffn_down.weight"]
    assert row.tolist() == [1, "Q8_0", (64, 96), 64 * 96, 64 * 3 * 34]
    assert main(["inspect", str(path), "--metadata", "--tensors"]) == 0
    out = capsys.readouterr().out
    assert "llama.block_count: 2" in out and "blk.1.ffn_down.weight" in out


def test_a_prompt_given_as_the_model_is_no_such_file():
    with pytest.raises(wb.ModelError, match="no such file"):
        wb.load("A long story " * 50 + ": go on")
