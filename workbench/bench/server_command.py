"""The llama-server command line that reproduces a measured trial."""

import os
import shlex
import subprocess
from pathlib import Path

from workbench.bench.engines.choose import BUILTIN_ENGINES, EngineName
from workbench.bench.engines.llama_build import find_binary
from workbench.bench.trial import FLAGS, Trial, as_flags
from workbench.llama_cpp.gpu_layers import convert_to_ngl, get_max_ngl
from workbench.models.model import Model

SERVER = "llama-server"


def build_server_command(model: Model, engine: EngineName, trial: Trial, n_offloaded_layers: int | None) -> str:
    """`n_offloaded_layers` is what `engine` reported for `trial`."""
    binary = None if engine in BUILTIN_ENGINES else find_binary(Path(engine), SERVER)
    words = [binary or SERVER, "-m", str(model.path), "-c", str(trial.llama_n_ctx), "-np", str(trial.n_parallel)]
    settings = {name: getattr(trial, name) for name in FLAGS if name != "n_ctx"}
    settings["n_gpu_layers"] = _choose_ngl(model, engine, trial, n_offloaded_layers)
    words += as_flags({name: value for name, value in settings.items() if value is not None}).split()
    if trial.kv_unified or (engine == "workbench" and trial.n_parallel > 1):  # our KV cache is always unified
        words.append("-kvu")
    if engine == "llama-cpp-python" and model.metadata.get(f"{model.architecture}.attention.sliding_window"):
        words.append("--swa-full")  # the library's default, but not the server's
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _choose_ngl(model: Model, engine: EngineName, trial: Trial, n_offloaded_layers: int | None) -> int | None:
    """Without -ngl the server offloads whatever fits, so an automatic count is pinned to what was measured."""
    count = trial.n_gpu_layers
    # A CPU build of the library ignores n_gpu_layers, and the server is another build.
    if count is None or (engine == "llama-cpp-python" and n_offloaded_layers == 0):
        count = n_offloaded_layers
    if count is None:
        return None
    if engine == "workbench":
        return convert_to_ngl(model, count)
    # --fit counts a layer as offloaded while its experts stay on the CPU, and an explicit -ngl would turn --fit off.
    has_experts = model.metadata.get(f"{model.architecture}.expert_count")
    return None if trial.n_gpu_layers is None and has_experts and count == get_max_ngl(model) else count
