"""What this machine lets the process use."""

import contextlib
import os
import platform
import re
from pathlib import Path


def default_threads() -> int:
    """One thread for each physical core that the affinity mask and the cgroup quota leave us."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    cores = physical_cores(cpus)
    if not cores:
        import psutil  # only here, so that Linux can decode without it

        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota())))


def physical_cores(cpus: set[int], root: Path = Path("/")) -> int:
    """How many cores these logical CPUs belong to. Hyper-threads of one core list the same siblings."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({read_text(root / topology.format(cpu)) or cpu for cpu in cpus})


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest cgroup limit, in CPUs, on this process or any group above it; infinite without one."""
    limits = (
        read_text(folder / "cpu.max")
        or f"{read_text(folder / 'cpu.cfs_quota_us')} {read_text(folder / 'cpu.cfs_period_us')}"
        for folder in cgroups(root)
    )
    found = (re.fullmatch(r"(\d+) (\d+)", limit) for limit in limits)
    return min((int(match[1]) / int(match[2]) for match in found if match), default=float("inf"))


def cgroups(root: Path = Path("/")) -> list[Path]:
    """The folders of this process's groups, version 1 or 2, each followed by those above it."""
    groups = re.findall(r"^\d+:(.*?):/(.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE)
    return [
        root / "sys/fs/cgroup" / controllers / level
        for controllers, group in groups
        for level in (Path(group), *Path(group).parents)
    ]


def last_cache_bytes(root: Path = Path("/")) -> int:
    """The last-level caches of all the CPUs together; 0 where the system does not say."""
    caches = root.glob("sys/devices/system/cpu/cpu*/cache/index[23]")
    sizes = {(cache.name, read_text(cache / "shared_cpu_list")): read_text(cache / "size") for cache in caches}
    last = max(sizes, default=("",))[0]
    return sum(int(size[:-1]) << 10 for (level, _), size in sizes.items() if level == last and size.endswith("K"))


def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()


def read_text(path: Path) -> str:
    """A system file's text; empty where there is no such file."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
