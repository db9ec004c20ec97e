"""The audit, on our kernels and on users'. It needs NVIDIA's compiler and disassembler, but no GPU."""

import pytest
from gguf import GGMLQuantizationType as Type

from workbench.backends.cuda.attention import Tiling, get_decode_module
from workbench.backends.cuda.compiler import PLAIN_MODULES, Module, compile_cubin, sources
from workbench.backends.cuda.sm90.checks import list_matmul_modules
from workbench.backends.cuda.sm90.matmul import get_matvec_module
from workbench.backends.cuda.weights import layout_of
from workbench.cli import main
from workbench.errors import InputError
from workbench.gpu import audit

pytest.importorskip("cuda.bindings")

ARCHS = (80, 89, 90, 120)
WAIT = "cudaGridDependencySynchronize();"
EARLY = f'extern "C" __global__ void early(const int* in, int* out) {{ const int x = *in; {WAIT} *out = x; }}'
LATE = f'extern "C" __global__ void late(const int* in, int* out) {{ {WAIT} *out = *in; }}'


def verdicts(source):
    return [kernel.verdict for kernel in audit.audit_source(source)]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_compiles_without_spills_and_waits_before_it_reads(arch):
    """Each kernel for each architecture. Its other variants are dealt among them; `workbench audit` takes all."""
    usual = [*PLAIN_MODULES, layout_of(Type.Q4_K).module, Tiling(128, False).module, get_decode_module(128, False)]
    others = [module for module in audit.our_modules(80) if module not in usual]
    kernels = audit.audit_ours(arch, usual + others[ARCHS.index(arch) :: len(ARCHS)])
    files = {name for name in sources() if name.endswith(".cu") and not name.startswith("sm90/")}
    assert {kernel.module.split()[0] for kernel in kernels} == files
    assert [(kernel.name, kernel.module) for kernel in kernels if kernel.spill_bytes] == []
    assert {kernel.verdict for kernel in kernels} == {"safe" if arch >= 90 else "no wait"}


def test_sm90_kernels_have_no_spills_hazards_or_serialized_wgmma():
    """Every attention variant and tiling, and a sample of the weight types. `workbench audit` takes all."""
    modules = [module for module in audit.our_modules(90) if module.needs_sm90a]
    matmuls = [module for module in modules if "BITS" in dict(module.constants)]
    sample = {*list_matmul_modules(layout_of(Type.Q4_K)), *matmuls[::11], *set(modules) - set(matmuls)}
    kernels = audit.audit_ours(90, list(sample))
    files = {name for name in sources() if name.endswith(".cu") and name.startswith("sm90/")}
    assert {kernel.module.split()[0] for kernel in kernels} == files
    assert [kernel.module for kernel in kernels if kernel.spill_bytes or kernel.verdict != "safe"] == []
    for kernel in kernels:
        # `gsb0` ends a group. A serialized wgmma is a group of its own.
        group_ends = ["gsb0" in instruction.operands for instruction in kernel.code if "HGMMA" in instruction.opcode]
        assert 4 * sum(group_ends) <= len(group_ends), kernel.module


def test_only_our_weight_helper_may_copy_before_the_wait(monkeypatch, tmp_path):
    module = get_matvec_module(layout_of(Type.Q4_0))
    (path := tmp_path / "theirs.cubin").write_bytes(module.cubin(90))
    assert [kernel.verdict for kernel in audit.audit_file(path)] == ["HAZARD"]

    source = sources()[module.file].replace(b"load_weights_bulk", b"load_bulk").replace(b"full, true)", b"full)")
    headers = sources() | {module.file: source}
    cubin = compile_cubin(module.source, "module.cu", "90a", headers, ["-default-device"])
    monkeypatch.setattr(Module, "cubin", lambda *_: cubin)
    assert [kernel.verdict for kernel in audit.audit_ours(90, [module])] == ["HAZARD"]


def test_the_command_accepts_sm_90a(tmp_path):
    (path := tmp_path / "fence.cu").write_text(LATE.replace(WAIT, f'{WAIT} asm volatile("wgmma.fence.sync.aligned;");'))
    assert main(["audit", str(path), "--arch", "sm_90a"]) == 0
    assert main(["audit", str(path), "--arch", "sm_90"]) == 1


@pytest.mark.parametrize("wait, status, verdict", [(WAIT, 0, "safe"), ("", 1, "no wait")])
def test_the_command_requires_each_of_our_kernels_to_wait(monkeypatch, capsys, wait, status, verdict):
    monkeypatch.setattr(audit, "our_modules", lambda _: [Module("rows.cu")])
    if not wait:
        planted = sources() | {"rows.cu": sources()["rows.cu"].replace(b"wait_for_predecessor();", b"", 1)}
        monkeypatch.setattr(Module, "cubin", lambda self, arch: compile_cubin(self.source, "m.cu", arch, planted))
    assert main(["audit"]) == status
    assert verdict in capsys.readouterr().out


def test_the_shared_hazard_is_flagged_and_its_twin_passes(shared, capsys):
    assert main(["audit", str(shared / "cases" / "pdl_hazard.cu")]) == 1
    _, plain, restricted, load = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (plain[:2], restricted[:2]) == (["plain", "safe"], ["with_restrict", "HAZARD"])
    assert int(plain[2]) > 0 and int(plain[3]) == 0 and int(plain[4]) >= 512
    assert "LDG.E.CONSTANT" in load


@pytest.mark.parametrize(
    "body, verdict",
    [
        ("*out = *in;", "no wait"),
        (f"if (n) {WAIT} *out = *in;", "HAZARD"),
        (f"for (int i = 0; i < n; ++i) {WAIT} *out = *in;", "HAZARD"),
        (f"const int x = atomicAdd(out + 1, 1); {WAIT} *out = x;", "HAZARD"),
        (f"if (threadIdx.x > n) return; {WAIT} for (int i = 0; i < n; ++i) out[i] = in[i];", "safe"),
        (f'asm volatile("prefetch.global.L2 [%0];" :: "l"(in)); {WAIT} *out = *in;', "safe"),
    ],
)
def test_every_path_counts(body, verdict):
    assert verdicts(f"__global__ void k(const int* in, int* out, int n) {{ {body} }}") == [verdict]


def test_spills_are_reported():
    body = "int a[64]; for (int i = 0; i < *at; ++i) a[at[i]] = i; *at = a[*at];"
    [kernel] = audit.audit_source(f"__global__ void k(int* at) {{ {body} }}")
    assert kernel.spill_bytes >= 256


def test_a_file_as_people_write_it(tmp_path):
    (tmp_path / "late.cuh").write_text(LATE)
    text = '#include <cstdint>\n#include <cuda_fp16.h>\n#include "late.cuh"\n// é\n__device__ uint32_t n;\n'
    (path := tmp_path / "my kernels.cu").write_text(text, "utf-8-sig", newline="\r\n")
    assert [(kernel.name, kernel.verdict) for kernel in audit.audit_file(path)] == [("late", "safe")]


def test_a_cubin(tmp_path):
    path = tmp_path / "early.cubin"
    path.write_bytes(compile_cubin(EARLY.encode(), "early.cu", 90, audit.HEADERS, ["--pre-include=prelude.h"]))
    assert main(["audit", str(path)]) == 1


@pytest.mark.parametrize(
    "name, content, complaint",
    [
        ("empty.cu", b"", "no kernels"),
        ("template.cu", b"template <class T> __global__ void k(T*) {}", "needs an instance"),
        ("host.cu", b"int main() {}", "nvcc -cubin"),
        ("wide.cu", LATE.encode("utf-16"), "UTF-8"),
        ("broken.cubin", b"not ELF", "cannot be disassembled"),
        ("kernel.ptx", b"", ".cu and .cubin"),
        ("absent.cu", None, "No such file"),
    ],
)
def test_a_bad_file_is_one_line_and_never_a_pass(tmp_path, capsys, name, content, complaint):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["audit", str(tmp_path / name)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert name in line and complaint in line


def test_an_empty_disassembly_fails():
    with pytest.raises(InputError, match="is empty"):
        audit.read_listing(" Function k:\n  REG:8 STACK:0 SHARED:0\n Function : k\n", "k.cubin")
