"""Compare kernels with the reference before their first result. A pass is cached by GPU, driver and source hash.

The general kernels must pass. The sm_90a kernels are optional, and they wait on mbarriers, where a fault is a hang
that no signal interrupts. So they are tested in a worker process, and a failure only disables them.
"""

import faulthandler
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from workbench.backends.cuda.compiler import fingerprint
from workbench.backends.cuda.device import Device
from workbench.errors import BackendError
from workbench.storage import cache_folder, get_import_path, load_or_build

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 60.0  # for each test, with its compilation


class SelfTest(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def limit(self) -> float: ...
    def error(self, device: Device) -> float: ...


def verify_kernels(device: Device, tests: Sequence[SelfTest], sm90_tests: Sequence[SelfTest] = ()) -> None:
    """Raise BackendError if a general kernel is wrong. Clear `device.uses_sm90` if an sm_90a kernel fails."""
    if (names := tuple(test.name for test in tests)) in device.verified_tests:
        return
    general_device = device.list_kernel_families()[0]
    for test in tests:
        _run_unless_cached(general_device, [test], partial(_run_test, general_device, test))
    if device.uses_sm90:
        all_tests = [*sm90_tests, *tests]
        try:
            _run_unless_cached(device, all_tests, partial(_run_in_worker, device.index, all_tests))
        except BackendError as error:
            log.warning("using the slower general kernels; WORKBENCH_SM90=0 skips this self-test: %s", error)
            device.uses_sm90 = False
    device.verified_tests.add(names)


def _run_unless_cached(device: Device, tests: Sequence[SelfTest], run: Callable[[], None]) -> None:
    def build_entry() -> bytes:
        log.info("compiling and testing the CUDA kernels for %s", ", ".join(names))
        run()
        return b"passed"

    names = [test.name for test in tests]
    key = fingerprint(names, device.name, device.driver_version, device.pdl, device.uses_sm90)
    load_or_build(cache_folder() / "cuda" / f"{key}.passed", build_entry)


def _run_test(device: Device, test: SelfTest) -> None:
    with device.active():
        error = test.error(device)
    if not error <= test.limit:
        raise BackendError(
            f"the kernels for {test.name} give wrong results on {device.name} (an error of {error:.2g}, where "
            f"{test.limit:.2g} is allowed); please report what `workbench gpu-check` writes"
        )


def _run_in_worker(device_index: int, tests: Sequence[SelfTest]) -> None:
    result = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        input=pickle.dumps((device_index, tests, TIMEOUT_SECONDS)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(get_import_path())},
    )
    if not result.returncode:
        return
    stderr = result.stderr.decode(errors="replace").strip()
    if "Timeout (" in stderr:  # from faulthandler
        raise BackendError(f"an sm_90a kernel did not finish in {TIMEOUT_SECONDS:g} s")
    last_line = stderr.rpartition("\n")[2]
    raise BackendError(f"the sm_90a self-test ended with status {result.returncode}: {last_line or 'no message'}")


def serve() -> None:
    """The worker's main function."""
    device_index, tests, timeout_seconds = pickle.load(sys.stdin.buffer)
    for test in tests:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)  # its thread needs no GIL
        _run_test(Device(device_index), test)
