"""Compile CUDA with NVRTC, which needs neither a driver nor a GPU. CuPy's own compiler needs both."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, Self

from workbench.errors import BackendError
from workbench.machine import default_threads
from workbench.storage import cache_folder, load_or_build


class CompileError(BackendError):
    pass


@functools.cache
def sources() -> dict[str, bytes]:
    """Every CUDA source, by its path below kernels/cuda."""

    def read_directory(directory: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
        for path in directory.iterdir():
            if path.is_dir():
                yield from read_directory(path, f"{prefix}{path.name}/")
            elif path.name.endswith((".cu", ".cuh")):
                yield prefix + path.name, path.read_bytes()

    return dict(sorted(read_directory(files("workbench.kernels.cuda"), "")))


def fingerprint(*details: object) -> str:
    """Changes with any kernel source, and with the details."""
    return hashlib.sha256(repr((sources(), details)).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Module:
    """One of our .cu files, with values for the constants that it leaves open."""

    file: str
    constants: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, file: str, **constants: int) -> Self:
        return cls(file, tuple((name, int(value)) for name, value in constants.items()))

    @property
    def source(self) -> bytes:
        lines = [f"constexpr int {name} = {value};" for name, value in self.constants]
        return "\n".join([*lines, f'#include "{self.file}"\n']).encode()

    @property
    def needs_sm90a(self) -> bool:
        return self.file.startswith("sm90/")

    def cubin(self, arch: int) -> bytes:
        """Machine code for sm_`arch`, kept in the cache folder."""
        path = cache_folder() / "cuda" / f"{fingerprint(self, arch, get_nvrtc_version())}.cubin"
        options = ["-default-device"]  # CUDA 12 would take a generic lambda for host code
        target = "90a" if self.needs_sm90a else arch
        return load_or_build(
            path, functools.partial(compile_cubin, self.source, "module.cu", target, sources(), options)
        )

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.constants if value)])


ROWS, HEADS, EXPERTS, RECURRENT, PROBE = PLAIN_MODULES = tuple(
    Module(f"{name}.cu") for name in ("rows", "heads", "experts", "recurrent", "probe")
)
SM90_PROBE = Module("sm90/probe.cu")


def compile_modules(modules: Iterable[Module], arch: int) -> None:
    """Fill the cache on all cores: NVRTC releases the GIL."""
    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(lambda module: module.cubin(arch), set(modules)))


def compile_cubin(
    source: bytes, name: str, arch: int | str, headers: dict[str, bytes], options: Sequence[str] = ()
) -> bytes:
    nvrtc = _nvrtc()
    names = [header.encode() for header in headers]
    program = checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(names), list(headers.values()), names))
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture=sm_{arch}", "--std=c++17", *options)]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            lines = log.rstrip(b"\0").decode(errors="replace").splitlines() or ["no reason given"]
            first = next((line for line in lines if "error" in line), lines[0])
            raise CompileError(f"{name} does not compile for sm_{arch}: {first}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, then any value."""
    if result[0]:
        raise BackendError(f"CUDA reported {result[0].name}")
    return result[-1]


def get_nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library itself is loaded by the first call
    except (ImportError, RuntimeError):
        raise BackendError(
            "NVRTC, the CUDA compiler, is not installed; install gguf-workbench[cuda13], [cuda12] or [dev]"
        ) from None
    return nvrtc
