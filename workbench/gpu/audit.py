"""Find loads that can run before the wait of a programmatic dependent launch, by reading the machine code.

The source and the PTX prove nothing: it is the assembler that moves a load, once `__restrict__` or `__ldg` has
promised that the data never changes. No GPU is needed.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from workbench.backends.cuda.attention import DECODE_HEAD_SIZES, HEAD_SIZES, Tiling, get_decode_module
from workbench.backends.cuda.compiler import PLAIN_MODULES, SM90_PROBE, CompileError, Module, compile_cubin
from workbench.backends.cuda.sm90.attention import HEAD_DIMS, get_attention_module
from workbench.backends.cuda.sm90.checks import list_matmul_modules
from workbench.backends.cuda.weights import layout_of
from workbench.errors import BackendError, InputError
from workbench.formats.quants import TUNED_TYPES
from workbench.machine import default_threads

WAIT = "ACQBULK"
# Whatever reads global memory: plain, generic, asynchronous, bulk, atomic, texture and surface.
READS = re.compile(r"U?LDG|LD\b|UBLKCP|UTMALDG|ATOMG?\b|TEX|TLD|TXD|SULD|SUATOM")
NOT_INSTALLED = "the audit needs NVIDIA's cuobjdump and nvdisasm; install gguf-workbench[dev]"
# What nvcc gives a file and NVRTC does not. The functions are templates, so that a file may define its own.
PRELUDE = b"""
template <int = 0> __device__ void cudaGridDependencySynchronize() { asm volatile("griddepcontrol.wait;":::"memory"); }
template <int = 0> __device__ void cudaTriggerProgrammaticLaunchCompletion() {
    asm volatile("griddepcontrol.launch_dependents;");
}
"""
INTEGERS = "".join(
    f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name};\n"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
).encode()
HEADERS = {"prelude.h": PRELUDE, "stdint.h": INTEGERS, "cstdint": INTEGERS}


@dataclass(frozen=True)
class Instruction:
    address: int
    predicate: str
    opcode: str
    operands: str

    @property
    def is_hinted_bulk_copy(self) -> bool:
        return self.opcode.startswith(("UBLKCP.S.G", "UTMALDG")) and "desc[" in self.operands

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.address:04x}", self.predicate, self.opcode, self.operands]))


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spill_bytes: int  # a thread's stack frame: spilled registers, and arrays that are indexed at run time
    shared_bytes: int  # static; a launch may add more
    code: tuple[Instruction, ...]
    module: str = ""

    @property
    def waits(self) -> bool:
        return any(instruction.opcode == WAIT for instruction in self.code)

    @property
    def early_loads(self) -> list[Instruction]:
        """Loads on any path from the entry that has not passed the wait. The order of the listing does not matter."""
        index = {instruction.address: i for i, instruction in enumerate(self.code)}
        reached, pending = set[int](), [0] if self.waits else []
        while pending:
            if (i := pending.pop()) in reached or i == len(self.code):
                continue
            reached.add(i)
            at, name = self.code[i], self.code[i].opcode.split(".")[0]
            if name in ("BRA", "JMP", "CALL", "BRX", "BRXU", "JMX", "JMXU"):
                match = re.search(r"0x([0-9a-f]+)$", at.operands)
                known = match and name in ("BRA", "CALL") and int(match[1], 16) in index
                pending += [index[int(match[1], 16)]] if match and known else index.values()  # else it may go anywhere
            always_jumps = at.opcode == "BRA" and "," not in at.operands
            if at.predicate or not (always_jumps or name in (WAIT, "RET") or (name == "EXIT" and not at.operands)):
                pending.append(i + 1)
        loads = [self.code[i] for i in sorted(reached) if READS.match(self.code[i].opcode)]
        # Only in our own modules does a cache hint mean that a bulk copy reads weights; see sm90/primitives.cuh.
        return [load for load in loads if not (self.module and load.is_hinted_bulk_copy)]

    @property
    def verdict(self) -> str:
        """ "no wait" is safe only if the kernel is never launched with the attribute that lets it start early."""
        return "HAZARD" if self.early_loads else "safe" if self.waits else "no wait"


def our_modules(arch: int) -> list[Module]:
    """Every module that the back end can load, except that quantized caches are taken at one head size."""
    tilings = [Tiling(*choice) for choice in product(HEAD_SIZES, (False, True), (False, True))]
    tilings += [Tiling(128, decoding, bits=(bits, bits)) for decoding in (False, True) for bits in (8, 4)]
    layouts = dict.fromkeys(map(layout_of, TUNED_TYPES))
    modules = [*PLAIN_MODULES, *(layout.module for layout in layouts), *(tiling.module for tiling in tilings)]
    modules += [get_decode_module(*choice) for choice in product(DECODE_HEAD_SIZES, (False, True))]
    if arch == 90:
        modules.append(SM90_PROBE)
        modules += [module for layout in layouts for module in list_matmul_modules(layout)]
        for is_bf16, is_paged in ((False, False), (True, False), (False, True)):
            modules += [get_attention_module(head_dim, is_bf16, is_paged) for head_dim in HEAD_DIMS]
    return modules


def audit_ours(arch: int = 90, modules: Sequence[Module] = ()) -> list[Kernel]:
    def audit(module: Module) -> list[Kernel]:
        return [replace(kernel, module=str(module)) for kernel in disassemble(module.cubin(arch), str(module))]

    with ThreadPoolExecutor(default_threads()) as pool:
        return [kernel for kernels in pool.map(audit, modules or our_modules(arch)) for kernel in kernels]


def audit_file(path: str | os.PathLike[str], arch: int | str = 90) -> list[Kernel]:
    """The kernels of a .cubin, or of a .cu file that holds device code only."""
    path = Path(path)
    if path.suffix.lower() == ".cubin":
        return disassemble(path.read_bytes(), str(path))
    if path.suffix.lower() not in (".cu", ".cuh"):
        raise InputError(f"{path}: the audit reads .cu and .cubin files")
    try:
        source = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    return audit_source(source, arch, path)


def audit_source(source: str, arch: int | str = 90, path: Path = Path("kernel.cu")) -> list[Kernel]:
    if "\0" in source:  # the compiler would stop there without a word
        raise InputError(f"{path}: this holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    folders = [path.parent, _locate("find_nvidia_header_directory", "cudart")]
    options = ["--pre-include=prelude.h", *(f"--include-path={folder}" for folder in folders if folder)]
    try:
        cubin = compile_cubin(source.encode(), str(path), arch, HEADERS, options)
    except CompileError as error:
        raise InputError(f"{error} (if it needs host code or other headers, audit what `nvcc -cubin` makes)") from None
    return disassemble(cubin, str(path))


def disassemble(cubin: bytes, name: str) -> list[Kernel]:
    cuobjdump, nvdisasm = (_locate("find_nvidia_binary_utility", tool) for tool in ("cuobjdump", "nvdisasm"))
    if not cuobjdump or not nvdisasm:
        raise BackendError(NOT_INSTALLED)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(cubin)
        environment = os.environ | {"NVDISASM_PATH": str(Path(nvdisasm).parent)}
        command = [cuobjdump, "-res-usage", "-sass", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        reason = done.stderr.replace(str(path), name).strip().partition("\n")[0]
        raise InputError(f"{name}: this cannot be disassembled: {reason}")
    return read_listing(done.stdout, name)


def read_listing(listing: str, name: str) -> list[Kernel]:
    """What cuobjdump printed. No code is a failed check, not a clean one."""
    bodies = dict(re.findall(r"Function : (\S+)(.*?)(?=Function : |\Z)", listing, re.DOTALL))
    usages = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+|UNKNOWN) SHARED:(\d+)", listing)
    if not usages or sorted(bodies) != sorted(function for function, *_ in usages):
        raise InputError(f"{name}: the disassembly has no kernels, or not one of each; a template needs an instance")
    kernels = []
    for function, registers, stack, shared in sorted(usages):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+)?\s*([A-Z][\w.]*)\s*(.*?)\s*;", bodies[function])
        if not lines:
            raise InputError(f"{name}: the disassembly of {function} is empty")
        code = tuple(Instruction(int(address, 16), *rest) for address, *rest in lines)
        kernels.append(Kernel(function, int(registers), int(stack) if stack.isdigit() else -1, int(shared), code))
    return kernels


def report(kernels: list[Kernel]) -> str:
    """A line for each kernel, and under it each load that is too early."""
    width = max(len(name) for name in ("kernel", *(kernel.name for kernel in kernels)))
    lines = [f"{'kernel':{width}}  verdict  registers  spill bytes  static shared bytes"]
    for kernel in kernels:
        sizes = f"{kernel.registers:9}  {kernel.spill_bytes:11}  {kernel.shared_bytes:19}"
        lines.append(f"{kernel.name:{width}}  {kernel.verdict:7}  {sizes}  {kernel.module}".rstrip())
        lines += [f"    before the wait: {load}" for load in kernel.early_loads]
    return "\n".join(lines)


def _locate(finder: str, name: str) -> str | None:
    try:
        from cuda import pathfinder

        found: str | None = getattr(pathfinder, finder)(name)
    except (ImportError, AttributeError):
        raise BackendError(NOT_INSTALLED) from None
    return found
