"""Machines that we lack, as the files in which Linux describes them.

The cores, capacities and memory nodes of the three named ones are those in the hwloc project's recordings of real
machines (open-mpi/hwloc 3b37b024a, tests/hwloc/linux). The rest are made up.
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def cpus(siblings, **each):
    """`siblings` lists the logical CPUs of each core. `each` maps a file, with __ for /, to a function of the CPU."""
    files = {"sys/devices/system/cpu/online": f"0-{sum(map(len, siblings)) - 1}"}
    for core in siblings:
        for cpu in core:
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, core))
            files |= {f"{folder}/{name.replace('__', '/')}": value(cpu) for name, value in each.items()}
    return files


def hyper_threaded(n_cores, **each):
    return cpus([(core, core + n_cores) for core in range(n_cores)], **each)


DESKTOP = hyper_threaded(8)
# Core i7-1370P (20em64t-hybrid-1p6c2t+2ca4co1t): 6 fast cores of two threads, then 8 efficiency cores.
HYBRID = cpus([(n, n + 1) for n in range(0, 12, 2)] + [(n,) for n in range(12, 20)])
# NVIDIA GB10 (nvidia-dgx-gb10): two clusters, each of 5 little cores and 5 big.
_CAPACITIES = [718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024]
BIG_LITTLE = cpus([(n,) for n in range(20)], cpu_capacity=_CAPACITIES.__getitem__)
# Two Xeon Silver 4108 (32intel64-2p8co2t+8ve).
TWO_SOCKETS = hyper_threaded(16) | {
    "sys/devices/system/node/node0/cpulist": "0-7,16-23",
    "sys/devices/system/node/node1/cpulist": "8-15,24-31",
}
# docker run --cpus 2, under each version of cgroups
QUOTA_V2 = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}
QUOTA_V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}
