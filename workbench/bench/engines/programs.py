"""A directory of llama.cpp's binaries. Every sample is one run of a binary, which loads the model again."""

import itertools
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from workbench.backends.base import Memory
from workbench.bench.engines.base import BuildChangedError, Engine
from workbench.bench.engines.llama_build import BATCHED, BENCH, PERPLEXITY, LlamaBuild
from workbench.bench.engines.llama_log import describe_exit, parse_memory, parse_offloaded_layers
from workbench.bench.engines.processes import kill_process_tree, list_process_tree
from workbench.bench.engines.provenance import build_provenance
from workbench.bench.parse import Records, parse_records
from workbench.bench.read import records_to_table
from workbench.bench.trial import Sample, Trial
from workbench.errors import BackendError, InputError
from workbench.models.model import Model

# The binaries print from a thread, and on a busy machine they often exit before it has caught up.
ATTEMPTS = 10


class Programs(Engine):
    def __init__(self, directory: Path, model: Model) -> None:
        self.model = model
        self.build = LlamaBuild(directory)
        self._peak_bytes = 0
        self._context_memories: dict[tuple[Any, ...], Memory] = {}
        if not self.build.binaries.keys() & {BENCH, BATCHED}:
            raise InputError(f"{directory} holds neither {BENCH} nor {BATCHED}; name the build directory")
        try:
            self._fingerprints = self.build.compute_fingerprints()
            identity = self.build.read_identity()
        finally:
            self.close()
        name = f"llama.cpp ({_abbreviate_home(directory)})"
        self.provenance = build_provenance(name, identity["build"], self._fingerprints, model) | identity

    def verify_provenance(self) -> None:
        self.model.check_paths()
        if self.build.compute_fingerprints() != self._fingerprints:
            raise BuildChangedError(self.provenance["engine"])

    def system_info(self) -> str:
        # Neither benchmark prints it. Given no questions, this binary prints it and stops; it needs no tokenizer.
        arguments = ("-m", str(self.model.path), "-c", "32", "-v", "-ngl", "0", "--multiple-choice")
        for _ in range(ATTEMPTS):
            if match := re.search(r"system_info: .*", self.build.read_output(PERPLEXITY, *arguments)):
                return match[0].strip()
        return ""

    def close(self) -> None:
        self.build.processes.close()

    def _run(self, trial: Trial, time_limit: float | None) -> Sample:
        commands = self._build_commands(trial)
        # llama-bench sizes its own KV cache, so its log understates the memory of an explicit n_ctx.
        context_memory = self._measure_memory(trial, time_limit) if trial.n_ctx and commands[0][0] == BENCH else None
        deadline = _compute_deadline(time_limit)
        self._peak_bytes = 0
        seconds = {"prefill": 0.0, "decode": 0.0}
        tokens = {"prefill": trial.n_prompt * trial.n_prompts, "decode": trial.n_gen * trial.n_parallel}
        memories = []
        for command in commands:
            rows = records_to_table(self._execute_until_complete(command, deadline), command[0])
            for phase, speed in zip(rows["phase"], rows["tokens_per_second"], strict=True):
                seconds[phase] = tokens[phase] / speed if speed else 0.0
            memories.append(parse_memory(self.log))
        if any(count and not seconds[phase] > 0 for phase, count in tokens.items()):
            raise BackendError("llama.cpp printed no speed; the work may not fit in n_ctx")
        # When llama-bench runs the phases apart, prefill has the larger compute buffer and decode the larger cache.
        weights, cache, scratch = context_memory or (max(sizes) for sizes in zip(*memories, strict=True))
        return Sample(
            prefill_seconds=seconds["prefill"],
            decode_seconds=seconds["decode"],
            memory_bytes=weights + cache + scratch or None,
            scratch_bytes=scratch or None,
            peak_memory_bytes=self._peak_bytes or None,
            n_offloaded_layers=parse_offloaded_layers(self.log),
        )

    def _measure_memory(self, trial: Trial, time_limit: float | None) -> Memory:
        """The buffers of a context of `trial.n_ctx` tokens. Without llama-batched-bench they are unknown, and 0."""
        if BATCHED in self.build.binaries and trial.context_key not in self._context_memories:
            (command,) = self._build_commands(replace(trial, depth=0, n_prompt=1, n_gen=0))
            if self._execute_until_complete(command, _compute_deadline(time_limit)):
                self._context_memories[trial.context_key] = parse_memory(self.log)
        return self._context_memories.get(trial.context_key, Memory(0, 0, 0))

    def _build_commands(self, trial: Trial) -> list[list[str]]:
        """Each command is a binary's name and its arguments."""
        binaries = self.build.binaries
        common = ["-m", self.model.path, "-v", "-b", trial.n_batch, "-ub", trial.n_ubatch or trial.n_batch]
        common += ["-ctk", trial.type_k, "-ctv", trial.type_v]
        common += [] if trial.llama_ngl is None else ["-ngl", trial.llama_ngl]
        commands: list[list[object]] = []
        # llama-batched-bench has no depth, but a prompt that is not reported does as well for decode.
        if BATCHED in binaries and not (trial.depth and trial.n_prompt):
            switches = {"-pps": trial.shared_prompt, "-tgs": trial.separate_decode, "-kvu": trial.kv_unified}
            command = [BATCHED, *common, "-c", trial.llama_n_ctx, "-t", trial.n_threads, "-tb", trial.n_threads_batch]
            command += ["-npp", trial.depth + trial.n_prompt, "-ntg", trial.n_gen, "-npl", trial.n_parallel]
            command += self._flash_flags[trial.flash_attn]
            command += [flag for flag, enabled in switches.items() if enabled]
            commands.append(command)
        elif BENCH in binaries and trial.n_parallel == 1:
            if trial.n_ctx and trial.n_ctx < trial.length:
                raise InputError(f"{trial.length} tokens do not fit in n_ctx={trial.n_ctx}")
            for n_prompt, n_gen, depth, n_threads in (
                (trial.n_prompt, 0, trial.depth, trial.n_threads_batch),
                (0, trial.n_gen, trial.depth + trial.n_prompt, trial.n_threads),
            ):
                if n_prompt or n_gen:
                    command = [BENCH, *common, "-r", 1, "-o", "json", "-fa", int(trial.flash_attn), "-t", n_threads]
                    command += ["-p", n_prompt, "-n", n_gen]
                    command += ["-d", depth] if depth else []
                    commands.append(command)
        elif trial.depth and trial.n_prompt and trial.n_parallel > 1:
            raise InputError("no llama.cpp binary times the prefill of several sequences at depth; set n_prompt=0")
        else:
            raise InputError(f"this needs {BENCH if BATCHED in binaries else BATCHED}, which is not in the directory")
        return [list(map(str, command)) for command in commands]

    @cached_property
    def _flash_flags(self) -> dict[bool, list[str]]:
        """-fa was a bare switch before it took on, off or auto."""
        takes_value = re.search(r"--flash-attn.*\bauto\b", self.build.read_output(BATCHED, "--help"))
        return {True: ["-fa", "on"], False: ["-fa", "off"]} if takes_value else {True: ["-fa"], False: []}

    def _execute_until_complete(self, command: list[str], deadline: float | None) -> Records:
        """The results follow the buffer sizes, so without them the log may be truncated too."""
        for _ in range(ATTEMPTS):
            if records := parse_records(self._execute(command, deadline))[0]:
                break
        return records

    def _execute(self, command: list[str], deadline: float | None) -> str:
        with self.build.start_binary(*command) as process:
            processes: list[psutil.Process] = []
            for poll_count in itertools.count(1):
                with suppress(subprocess.TimeoutExpired):
                    output, self.log = process.communicate(timeout=0.1)
                    break
                # The binary may be a wrapper script's child. Listing children is costly, so the interval doubles.
                if poll_count.bit_count() == 1:
                    processes = list_process_tree(process.pid)
                for member in processes:
                    with suppress(psutil.Error):
                        self._peak_bytes = max(self._peak_bytes, member.memory_info().rss)
                if deadline is not None and time.perf_counter() > deadline:
                    kill_process_tree(process.pid)
                    self.log = process.communicate()[1]
                    raise TimeoutError
        if process.returncode:
            raise BackendError(f"{command[0]} {describe_exit(process.returncode, self.log)}")
        return output or self.log  # older builds print the table among the log


def _compute_deadline(time_limit: float | None) -> float | None:
    return None if time_limit is None else time.perf_counter() + time_limit


def _abbreviate_home(directory: Path) -> Path:
    """Keeps the user's name out of results. In a container, the home directory may be the root."""
    home = Path.home()
    return "~" / directory.relative_to(home) if home.name and directory.is_relative_to(home) else directory
