import math
import os
import subprocess
import sys

import pytest
import sysfs

from workbench import machine


@pytest.mark.parametrize(("allowed", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9}, 2), ({98, 99}, 2)])
def test_hyper_threads_of_a_core_count_once(tmp_path, allowed, cores):
    assert machine.physical_cores(set(allowed), sysfs.write(tmp_path, sysfs.DESKTOP)) == cores


NESTED = {"proc/self/cgroup": "0::/pods/one", "sys/fs/cgroup/pods/one/cpu.max": "max 100000"}


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        (sysfs.QUOTA_V2, 2),
        (sysfs.QUOTA_V1, 2),
        (sysfs.QUOTA_V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1}, math.inf),
        (NESTED, math.inf),
        (NESTED | {"sys/fs/cgroup/pods/cpu.max": "150000 100000", "sys/fs/cgroup/cpu.max": "800000 100000"}, 1.5),
    ],
)
def test_the_quota_is_the_tightest_of_the_groups_above_us(tmp_path, files, quota):
    assert machine.cpu_quota(sysfs.write(tmp_path, files)) == quota


@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2.9, 2), (math.inf, 8)])
def test_default_threads_stay_within_the_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(machine, "physical_cores", lambda cpus: 8)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.default_threads() == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_default_threads_follow_a_real_affinity_mask():
    code = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); from workbench import machine; "
    assert subprocess.check_output([sys.executable, "-c", code + "print(machine.default_threads())"]).strip() == b"1"


def test_last_level_caches_are_added_up_once_each(tmp_path):
    files = sysfs.hyper_threaded(
        4, cache__index2__size=lambda cpu: "512K", cache__index2__shared_cpu_list=lambda cpu: cpu % 4,
        cache__index3__size=lambda cpu: "32768K", cache__index3__shared_cpu_list=lambda cpu: cpu % 4 // 2,
    )  # fmt: skip
    assert machine.last_cache_bytes(sysfs.write(tmp_path, files)) == 64 << 20
