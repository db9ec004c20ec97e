"""Identify the build, the model and the machine. Samples that differ in any of them are never pooled or resumed."""

import functools
import hashlib
import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.machine import cpu_name
from workbench.models.model import Model

# Environment variables that select kernels, devices, allocators or thread placement in any engine.
_RUNTIME_VARIABLES = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|BLIS|VECLIB)_\w+|KMP_(AFFINITY|BLOCKTIME)|\w+_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
    r"|CUDA_DEVICE_ORDER|HSA_OVERRIDE_GFX_VERSION|ONEAPI_DEVICE_SELECTOR|LD_PRELOAD"
)
_LLAMA_CPP_VARIABLES = re.compile(r"GGML_\w+|LLAMA_(?!ARG_|API_KEY|CACHE|CPP_|LOG_)\w+")
_LLAMA_CPP_FILE = re.compile(r"llama|ggml|config\.ini")
_SHARED_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll|metal|metallib)$")
MODEL_CHUNK_COUNT = 64
MODEL_CHUNK_BYTES = 1 << 16


def build_provenance(engine: str, build: str, fingerprints: Iterable[str], model: Model) -> dict[str, Any]:
    """`build_id` hashes `fingerprints` and the runtime settings, so it changes even where the version does not."""
    cpus = get_usable_cpus()
    affinity = cpus if len(cpus) < (os.cpu_count() or 0) else "all"
    components = [*fingerprints, *_list_variables(_RUNTIME_VARIABLES, os.environ), f"affinity {affinity}"]
    return {
        "engine": engine,
        "build": build,
        "build_id": hashlib.sha256(repr(components).encode()).hexdigest()[:12],
        "model": model.name if model.file_type in model.name else f"{model.name} {model.file_type}",
        "model_id": compute_model_id(model),
        "model_size": model.n_bytes,
        "host": socket.gethostname(),
        "cpu_info": cpu_name(),
        "n_cpus": len(cpus),
    }


def compute_model_id(model: Model) -> str:
    """Hash evenly spaced chunks of every part: hashing all of 400 GB would take longer than the benchmark."""
    model.check_paths()
    digest = hashlib.sha256()
    for path in model.paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for index in range(MODEL_CHUNK_COUNT):
                file.seek(size * index // MODEL_CHUNK_COUNT)
                digest.update(file.read(MODEL_CHUNK_BYTES))
    return digest.hexdigest()[:12]


def find_llama_cpp_libraries(directory: Path) -> list[Path]:
    paths = directory.glob("*")
    return [path for path in paths if _LLAMA_CPP_FILE.search(path.name) and _SHARED_LIBRARY.search(path.name)]


def fingerprint_llama_cpp(paths: Iterable[Path], environment: Mapping[str, str]) -> list[str]:
    """Describe each of `paths` that exists, and llama.cpp's variables in `environment`."""
    fingerprints = []
    for path in {path.resolve() for path in paths if path.is_file()}:
        status = path.stat()
        # Size and mtime suffice for system libraries, which can total gigabytes.
        if _LLAMA_CPP_FILE.search(path.name):
            fingerprints.append(f"{path.name} {_hash_file(path, status.st_ino, status.st_ctime_ns)}")
        else:
            fingerprints.append(f"{path.name} {status.st_size} {status.st_mtime_ns}")
    return [*sorted(fingerprints), *_list_variables(_LLAMA_CPP_VARIABLES, environment)]


def get_usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@functools.lru_cache(maxsize=1024)
def _hash_file(path: Path, inode: int, ctime_ns: int) -> str:
    """`inode` and `ctime_ns` only invalidate the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_variables(pattern: re.Pattern[str], environment: Mapping[str, str]) -> list[str]:
    return sorted(f"{name}={value}" for name, value in environment.items() if pattern.fullmatch(name))
