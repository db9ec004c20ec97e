"""The sm_90a self-test in a real worker process, which emulates a GPU of its own."""

import pytest

import workbench as wb
from workbench.backends.cuda import self_test
from workbench.gpu.cases import MODEL_TOLERANCE

from .test_models import error_of

SITE_HOOK = """
import pathlib, pytest
from {module} import Gpu, Toolchain
gpu = Gpu(Toolchain(pathlib.Path({directory!r})), pytest.MonkeyPatch())
gpu.properties["major"] = 9
for fault in {faults!r}:
    gpu.plant(*fault)
"""
ENTRY = "    Cursor cursor;\n\n    if (warp == WARPS)"
FAULTS = {
    "wrong": ("- ZERO * segment.sum", "", "sm_90a tiling give wrong results"),
    "crash": (ENTRY, f"__builtin_trap();{ENTRY}", "ended with status -"),
    "hang": (ENTRY, f"for (volatile int forever = 1; forever;);{ENTRY}", "did not finish"),
}


@pytest.fixture
def inject_faults(gpu, hopper, stand_in, toolchain, tmp_path, monkeypatch):
    """Installs the emulator, with the same faults, in this process and in the worker."""

    def inject(*faults):
        hook = SITE_HOOK.format(module="emulator", directory=str(toolchain.folder), faults=faults)
        (tmp_path / "emulator").symlink_to(stand_in.HERE)
        (tmp_path / "sitecustomize.py").write_text(hook)
        monkeypatch.syspath_prepend(tmp_path)
        for fault in faults:
            gpu.plant(*fault)

    return inject


def list_sm90_kernels(gpu):
    return [name for name in dict(gpu.log) if name.endswith("sm90")]


def test_a_pass_enables_the_kernels_and_is_cached(gpu, inject_faults, model, monkeypatch, caplog):
    inject_faults()
    monkeypatch.setattr(self_test, "TIMEOUT_SECONDS", 600)
    wb.Context(model, backend="cuda")
    assert not list_sm90_kernels(gpu)
    monkeypatch.setattr(self_test, "_run_in_worker", lambda *_: pytest.fail("the pass was not cached"))
    assert error_of(model) < MODEL_TOLERANCE
    assert len(list_sm90_kernels(gpu)) == 3
    assert not caplog.text


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_disabled_and_the_result_stays_right(gpu, inject_faults, model, monkeypatch, caplog, fault):
    old, new, message = FAULTS[fault]
    inject_faults(("sm90/matvec.cu", old, new))
    monkeypatch.setattr(self_test, "TIMEOUT_SECONDS", 5 if fault == "hang" else 600)
    assert error_of(model) < MODEL_TOLERANCE
    assert not list_sm90_kernels(gpu)
    assert message in caplog.text
