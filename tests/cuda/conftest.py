import shutil

import pytest
import tiny

import workbench as wb
from workbench.backends.cuda.device import Device, gpu_device


@pytest.fixture(scope="session")
def stand_in():
    pytest.importorskip("cuda.bindings")
    if not shutil.which("g++"):
        pytest.skip("the host stand-in for a GPU needs g++")
    from . import stand_in

    return stand_in


@pytest.fixture(scope="session")
def toolchain(stand_in, tmp_path_factory):
    return stand_in.Toolchain(tmp_path_factory.mktemp("host-kernels"))


@pytest.fixture
def gpu(stand_in, toolchain, monkeypatch, tmp_path):
    """A host stand-in for the GPU. Its checks at first use must not be remembered for a real one."""
    monkeypatch.setattr("workbench.backends.cuda.self_test.cache_folder", lambda: tmp_path)
    monkeypatch.setenv("WORKBENCH_PDL", "1")
    monkeypatch.setattr("workbench.backends.cuda.device.ROOF_BYTES", 1 << 18)
    monkeypatch.setattr("workbench.backends.cuda.device.ROOF_MULTIPLIES", 1)
    yield stand_in.Gpu(toolchain, monkeypatch)
    gpu_device.cache_clear()


@pytest.fixture
def device(gpu):
    return Device()


@pytest.fixture
def hopper(gpu):
    """An emulated sm_90 device. The default is sm_120, which runs the general kernels."""
    gpu.properties["major"] = 9
    return Device()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "model.gguf"
    return wb.load(tiny.model(path, "Q4_0", width=128, ffn=160, heads=2, kv_heads=1, layers=3))


@pytest.fixture
def trusted(gpu, monkeypatch):
    """The stand-in, without the checks at first use, which have their own tests."""
    monkeypatch.setattr("workbench.backends.cuda.self_test._run_unless_cached", lambda *_: None)
    return gpu
