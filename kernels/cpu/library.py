"""Finds compiled kernels in the cache, has the missing ones compiled, and loads them. Loading needs no Numba."""

import base64
import functools
import hashlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from workbench.errors import BackendError
from workbench.formats import quants
from workbench.kernels.cpu.bridge import Body
from workbench.kernels.cpu.isa import Isa, available
from workbench.machine import default_threads
from workbench.storage import cache_folder, get_import_path, read_cache_entry

log = logging.getLogger(__name__)
MAX_COMPILERS = 4  # each takes about 250 MB


@dataclass(frozen=True)
class Kernel:
    make: Callable[..., Body]
    isa: Isa
    constants: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.make.__name__}{self.constants!r} for {self.isa.name}"

    @property
    def path(self) -> Path:
        return cache_folder() / _relative_path(self)


_linked: dict[Kernel, tuple[int, Any]] = {}  # an address, and the engine without which it means nothing
_linking = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit this lock, or LLVM's, from a thread that it lacks
    os.register_at_fork(before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release)


def load(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The address of each kernel's `entry(row, begin, end, scratch)`, valid for the life of the process."""
    wanted = dict.fromkeys(kernels)
    with _linking:
        objects = {kernel: read_cache_entry(kernel.path) for kernel in wanted if kernel not in _linked}
        missing = [kernel for kernel, code in objects.items() if code is None]
        compiled_objects = _compile(missing) if missing else {}
        for kernel, code in objects.items():
            _linked[kernel] = _link(code or compiled_objects[kernel], kernel.isa)
    return {kernel: _linked[kernel][0] for kernel in wanted}


def target_machine(isa: Isa) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    cpu, features = _target(isa)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, reloc="default", codemodel="jitdefault", jit=True)


@functools.cache
def _target(isa: Isa) -> tuple[str, str]:
    """LLVM's CPU and features. A lower path gets only its own instructions, so it is the code that such a CPU runs."""
    if isa == next(iter(available().values())) and isa.is_x86:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return "haswell" if isa.is_x86 else "generic", ",".join(f"+{name}" for name in isa.features)


@functools.cache
def _relative_path(kernel: Kernel) -> Path:
    digest = hashlib.sha256(f"{kernel}{_target(kernel.isa)}".encode()).hexdigest()[:16]
    return Path("cpu-kernels", _sources_digest(), f"{kernel.make.__name__}-{digest}.o")


@functools.cache
def _sources_digest() -> str:
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(quants.__file__)]
    versions = f"{llvmlite.__version__} {llvm.get_process_triple()}".encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, sources)])).hexdigest()[:16]


def _link(code: bytes, isa: Isa) -> tuple[int, Any]:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address("entry"), engine


def _compile(missing: list[Kernel]) -> dict[Kernel, bytes]:
    """The object code comes back through a pipe, since the cache may be read-only."""
    isa, wanted = missing[0].isa, f"{len(missing)} CPU kernel{'s' * (len(missing) > 1)}"
    log.warning("Compiling %s for %s. This takes some seconds, once.", wanted, isa.name)
    cpu, features = _target(isa)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    environment["PYTHONPATH"] = os.pathsep.join(get_import_path())
    environment["NUMBA_OPT"] = "0"  # Numba would optimise a helper again in each of its callers; we do it once
    command = [sys.executable, "-P", "-m", "workbench.kernels.cpu.compiler"]
    n_compilers = min(default_threads(), MAX_COMPILERS, len(missing))
    pipe = subprocess.PIPE
    with ThreadPoolExecutor(n_compilers) as readers, ExitStack() as running:
        jobs = []
        for index in range(n_compilers):
            compiler = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
            running.callback(compiler.kill)
            kernels = missing[index::n_compilers]
            request = pickle.dumps([(kernel, kernel.path) for kernel in kernels])
            jobs.append((compiler, kernels, readers.submit(compiler.communicate, request)))
        objects: dict[Kernel, bytes] = {}
        for compiler, kernels, output in jobs:
            stdout, stderr = output.result()
            if compiler.returncode:
                message = stderr.decode(errors="replace").strip()
                error = BackendError(f"compiling the CPU kernels failed: {message.rpartition(chr(10))[2]}")
                error.add_note(message)
                raise error
            # Anything that a site hook prints at start-up comes before these lines.
            objects.update(zip(kernels, map(base64.b64decode, stdout.splitlines()[-len(kernels) :]), strict=True))
        return objects
