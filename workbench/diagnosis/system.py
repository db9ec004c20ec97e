"""A description of the machine at one moment. What a system does not tell is empty, and raises no finding."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from workbench.machine import cgroups, cpu_quota, physical_cores, read_text

# NVML's bits for a clock held down by something other than the ordinary power limit.
_SLOWED_BY = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power supply"}


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int = 0
    busy_percent: int = 0
    read_bytes_per_second: float = 0  # rated, not measured
    slowed_by: str = ""


@dataclass(frozen=True)
class System:
    n_cpus: int  # the logical CPUs that this process may run on
    n_cores: int  # their physical cores
    n_fast_cores: int  # those that are not efficiency cores
    available_bytes: int
    n_machine_cores: int = 0  # llama.cpp's default -t: the whole machine's cores, less Intel's efficiency cores
    n_reachable_cores: int = 0  # the fast cores of one memory node that we would have without an affinity mask
    node_cores: tuple[int, ...] = ()  # our cores on each memory node
    cpus: str = ""
    quota: float = float("inf")
    clock_share: float = 1.0  # the highest frequency allowed, over the highest that the CPU has
    gpus: tuple[Gpu, ...] = ()
    totals: dict[str, int] = field(default_factory=dict)  # since boot: heat_events, swapped_in_bytes, disk_bytes

    @property
    def max_threads(self) -> int:
        """More than this many cannot all be running."""
        return max(1, int(min(self.n_cpus, self.quota + 0.5)))

    @property
    def usual_threads(self) -> int:
        return max(1, int(min(self.n_fast_cores, self.quota)))


def describe_system(root: Path = Path("/"), allowed: set[int] | None = None) -> System:
    """This machine, or one whose /sys and /proc are laid out under `root`."""
    folder, memory = root / "sys/devices/system", _available_bytes(root)
    if not (online := _cpus(folder / "cpu/online")):
        return _without_sysfs(memory)
    allowed = allowed or set(getattr(os, "sched_getaffinity", lambda _: online)(0))
    sets = (_cpus(group / name) for group in cgroups(root) for name in ("cpuset.cpus.effective", "cpuset.cpus"))
    reachable = next(filter(None, sets), online)
    capacity = {cpu: _whole(folder / f"cpu/cpu{cpu}/cpu_capacity") for cpu in online}
    # Where the kernel does not list Intel's efficiency cores, they are the ones without a second thread.
    single = {cpu for cpu in online if len(_cpus(folder / f"cpu/cpu{cpu}/topology/thread_siblings_list")) < 2}
    atoms = _cpus(root / "sys/devices/cpu_atom/cpus") or (single if single < online else set())
    slow = atoms or {cpu for cpu in online if capacity[cpu] < 0.75 * max(capacity.values())}
    nodes = [cpus for path in sorted(folder.glob("node/node*/cpulist")) if (cpus := _cpus(path))] or [online]
    allowed_clock, best_clock = (
        sum(_whole(folder / f"cpu/cpu{cpu}/cpufreq/{name}_max_freq") for cpu in allowed)
        for name in ("scaling", "cpuinfo")
    )
    paging = dict(re.findall(r"^(pswpin|pgpgin) (\d+)", read_text(root / "proc/vmstat"), re.MULTILINE))
    return System(
        n_cpus=len(allowed),
        n_cores=physical_cores(allowed, root),
        n_fast_cores=physical_cores(allowed - slow or allowed, root),
        available_bytes=memory,
        n_machine_cores=physical_cores(online - atoms, root),
        n_reachable_cores=max(physical_cores(node & reachable - slow, root) for node in nodes),
        node_cores=tuple(physical_cores(node & allowed, root) for node in nodes if node & allowed),
        cpus=",".join(map(str, sorted(allowed))),
        quota=cpu_quota(root),
        clock_share=allowed_clock / best_clock if allowed_clock and best_clock else 1.0,
        gpus=_nvidia_gpus(),
        totals={
            "heat_events": sum(map(_whole, folder.glob("cpu/cpu*/thermal_throttle/*_throttle_count"))),
            "swapped_in_bytes": int(paging.get("pswpin", 0)) * os.sysconf("SC_PAGE_SIZE"),
            "disk_bytes": int(paging.get("pgpgin", 0)) << 10,
        },
    )


def watch_others(seconds: float) -> tuple[float, list[str]]:
    """How many of our CPUs are busy while we sleep, and the processes that use the most."""
    ours = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)

    def used() -> dict[tuple[int, str], float]:
        infos = (process.info for process in psutil.process_iter(["pid", "name", "cpu_times"]))
        return {(i["pid"], i["name"]): sum(i["cpu_times"][:2]) for i in infos if i["cpu_times"] and i["pid"]}

    began, before = time.perf_counter(), used()
    loads = psutil.cpu_percent(seconds, percpu=True)
    shares = {key: (now - before.get(key, now)) / (time.perf_counter() - began) for key, now in used().items()}
    top = sorted((key for key in shares if shares[key] > 0.2 and key[0] != os.getpid()), key=lambda key: -shares[key])
    busy = sum(load for cpu, load in enumerate(loads) if cpu in ours) / 100
    return busy, [f"{name} (process {pid}) uses {shares[pid, name]:.0%} of a CPU" for pid, name in top[:3]]


def _without_sysfs(memory: int) -> System:
    n_cpus = os.cpu_count() or 1
    n_cores = n_fast = psutil.cpu_count(logical=False) or n_cpus
    gpus = _nvidia_gpus()
    if sys.platform == "darwin":
        said = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, text=True)
        n_fast = int(said.stdout.strip() or n_cores)
        gpus = (Gpu("Apple's GPU", memory),) if os.uname().machine == "arm64" else ()
    return System(n_cpus, n_cores, n_fast, memory, n_fast, gpus=gpus)


def _available_bytes(root: Path) -> int:
    available = psutil.virtual_memory().available
    for group in cgroups(root):
        if limit := _whole(group / "memory.max") or _whole(group / "memory.limit_in_bytes"):
            held = re.search(r"^(?:anon|total_rss) (\d+)", read_text(group / "memory.stat"), re.MULTILINE)
            available = min(available, limit - (int(held[1]) if held else 0))  # cached files give way
    return max(1, available)


def _nvidia_gpus() -> tuple[Gpu, ...]:
    import pynvml as nvml

    def ask(query: Callable[..., Any], *arguments: object) -> Any:
        with suppress(nvml.NVMLError):  # many cards and virtual machines answer only some questions
            return query(*arguments)
        return 0

    if ask(nvml.nvmlInit) == 0:
        return ()
    gpus = []
    for handle in filter(None, (ask(nvml.nvmlDeviceGetHandleByIndex, n) for n in range(ask(nvml.nvmlDeviceGetCount)))):
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        megahertz = ask(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_MEM)
        gpus.append(
            Gpu(
                str(ask(nvml.nvmlDeviceGetName, handle) or "an NVIDIA GPU"),
                getattr(ask(nvml.nvmlDeviceGetMemoryInfo, handle), "free", 0),
                getattr(ask(nvml.nvmlDeviceGetUtilizationRates, handle), "gpu", 0),
                2e6 * megahertz * ask(nvml.nvmlDeviceGetMemoryBusWidth, handle) / 8,
                " and ".join(dict.fromkeys(why for bit, why in _SLOWED_BY.items() if reasons & bit)),
            )
        )
    ask(nvml.nvmlShutdown)
    return tuple(gpus)


def _cpus(path: Path) -> set[int]:
    """A list such as 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", read_text(path))
    return {cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1)}


def _whole(path: Path) -> int:
    return int(text) if (text := read_text(path)).isdigit() else 0
