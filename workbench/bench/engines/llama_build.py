"""A directory of llama.cpp's binaries: which build it is, and which files it runs."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from workbench.bench.engines.processes import ProcessGroup
from workbench.bench.engines.provenance import find_llama_cpp_libraries, fingerprint_llama_cpp

BENCH = "llama-bench"
BATCHED = "llama-batched-bench"
PERPLEXITY = "llama-perplexity"

# "version: 9222 (3c585b3)", and in releases with a version number "version: 1.0.0 (build 9222, commit 3c585b3)".
_VERSION = re.compile(r"(?m)^version: (?P<text>(?:\S+ \(build )?(?P<number>\d+)(?: \(|, commit )(?P<commit>[^)\s]+)\))")
_DEVICE = re.compile(r"(?m)^  (?P<backend>[A-Za-z]+)(?P<index>\d*): (?P<description>.+) \(\d+ MiB, \d+ MiB free\)")


def find_binary(directory: Path, name: str) -> str | None:
    """Search an installation, a build directory or a checkout. The result is an absolute path."""
    for subdirectory in ("", "bin", "build/bin", "build/bin/Release"):
        if path := shutil.which(directory.expanduser().absolute() / subdirectory / name):
            return path
    return None


class LlamaBuild:
    def __init__(self, directory: Path) -> None:
        self.binaries = {name: path for name in (BENCH, BATCHED, PERPLEXITY) if (path := find_binary(directory, name))}
        self.processes = ProcessGroup()
        # LLAMA_ARG_* variables would change settings that the row does not record.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}

    def start_binary(
        self, name: str, *arguments: str, **variables: str
    ) -> AbstractContextManager[subprocess.Popen[str]]:
        return self.processes.start_process(
            [self.binaries[name], *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=self._environment | {"LC_NUMERIC": "C", "GGML_NO_BACKTRACE": "1"} | variables,
        )

    def read_output(self, name: str, *arguments: str, **variables: str) -> str:
        """Run a binary and return its stdout and stderr; empty if the directory has no such binary."""
        if name not in self.binaries:
            return ""
        with self.start_binary(name, *arguments, **variables) as process:
            return "\n".join(process.communicate())

    def read_identity(self) -> dict[str, Any]:
        """`build`, and whichever of llama-bench's build_commit, build_number, backends and gpu_info are reported."""
        identity: dict[str, Any] = {}
        version = _VERSION.search(self.read_output(BATCHED, "--version"))
        if version:
            identity = {"build_commit": version["commit"], "build_number": int(version["number"])}
        identity |= self._probe_llama_bench() or self._list_devices()
        if version:
            identity["build"] = version["text"]
        elif "build_commit" in identity:
            identity["build"] = f"{identity.get('build_number', 0)} ({identity['build_commit']})"
        return {"build": "unknown"} | identity

    def compute_fingerprints(self) -> list[str]:
        """They change when a binary, a library that it loads or a configuration file changes."""
        paths = [*map(Path, self.binaries.values()), *self._loaded_libraries]
        for directory in {Path(binary).resolve().parent for binary in self.binaries.values()}:
            for library_directory in (directory, directory.parent / "lib", directory.parent / "lib64"):
                paths += find_llama_cpp_libraries(library_directory)
        user_directory = self._environment.get("XDG_CONFIG_HOME") or self._environment.get("APPDATA") or "~/.config"
        for directory in (Path("/etc"), Path(user_directory).expanduser()):
            paths.append(directory / "llama.cpp" / "config.ini")
        return fingerprint_llama_cpp(paths, self._environment)

    @cached_property
    def _loaded_libraries(self) -> list[Path]:
        """As glibc's loader reports them, so through wrapper scripts, RPATH, LD_LIBRARY_PATH and dlopen."""
        output = "\n".join(self.read_output(name, "--help", LD_DEBUG="libs") for name in (BENCH, BATCHED))
        paths = re.findall(r"(?m)^ *\d+:\t(?:calling init|initialize program): (.*/.*)$", output)
        return [Path(path).absolute() for path in paths]

    def _probe_llama_bench(self) -> dict[str, Any]:
        """llama-bench reports its backends only in a result row, so it is given a model that loads instantly."""
        if BENCH not in self.binaries:
            return {}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "probe.gguf")
            _write_probe_model(path)
            flags = ["-p", "1", "-n", "0", "-r", "1", "-t", "1", "-ngl", "0", "-o", "json"]
            output = self.read_output(BENCH, "-m", str(path), *flags)
        fields: dict[str, Any] = dict(re.findall(r'"(build_commit|backends|gpu_info)": "([^"]+)"', output))
        if number := re.search(r'"build_number": (\d+)', output):
            fields["build_number"] = int(number[1])
        return fields

    def _list_devices(self) -> dict[str, str]:
        output = self.read_output(BATCHED if BATCHED in self.binaries else BENCH, "--list-devices")
        if "Available devices:" not in output:
            return {}
        devices = list(_DEVICE.finditer(output))
        backends = ",".join(dict.fromkeys(device["backend"] for device in devices))
        gpu_info = ", ".join(device["description"] for device in devices if device["index"])
        return {"backends": backends or "CPU"} | ({"gpu_info": gpu_info} if gpu_info else {})


def _write_probe_model(path: Path) -> None:
    """A one-layer Llama model whose every dimension is 64."""
    size = 64
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_context_length(size)
    writer.add_embedding_length(size)
    writer.add_feed_forward_length(size)
    writer.add_vocab_size(size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    projections = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in ("token_embd", "output", *(f"blk.0.{projection}" for projection in projections)):
        writer.add_tensor(f"{name}.weight", np.zeros((size, size), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
