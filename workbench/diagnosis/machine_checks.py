"""Faults of the machine, which no flag cures. They compare the system before the runs with the system after."""

from collections.abc import Iterator

from workbench.diagnosis.exam import Exam
from workbench.diagnosis.findings import Finding
from workbench.instruments.plan import size


def _cpu_works(exam: Exam) -> bool:
    return exam.n_offloaded < exam.plan.n_layers


def _growth(exam: Exam, total: str) -> int:
    return (exam.later or exam.system).totals.get(total, 0) - exam.system.totals.get(total, 0)


def restricted_affinity(exam: Exam) -> Iterator[Finding]:
    """One memory node, the fast cores or one thread of each core are good masks; a container's share is no mask."""
    system = exam.system
    reachable = min(system.n_reachable_cores, system.quota)
    if _cpu_works(exam) and reachable >= 1.25 * system.n_cores:
        summary = f"an affinity mask keeps this process on {system.n_cores} of {reachable:g} cores"
        fix = "start it without taskset or numactl; a mask is inherited, so look at `taskset -p $$` too"
        yield Finding("restricted-affinity", summary, [f"the CPUs allowed are {system.cpus}"], fix)


def numa(exam: Exam) -> Iterator[Finding]:
    nodes, n_threads = exam.system.node_cores, exam.trial.n_threads
    if _cpu_works(exam) and len(nodes) > 1 and n_threads > max(nodes):
        summary = f"{n_threads} threads span {len(nodes)} memory nodes, so many reads cross between sockets"
        one_node = f"numactl --cpunodebind=0 --membind=0 with -t {nodes[0]}"
        fix = f"{one_node}, if the model fits in one node; otherwise llama.cpp's --numa distribute"
        evidence = [f"cores on each node: {', '.join(map(str, nodes))}"]
        yield Finding("numa", summary, evidence, fix, settle=f"run the doctor again under {one_node}")


def busy_cpu(exam: Exam) -> Iterator[Finding]:
    if exam.n_taken and _cpu_works(exam):
        summary = f"other processes keep {exam.others:.1f} of the {exam.system.n_cpus} CPUs busy"
        evidence = exam.neighbours or ["they are not visible from here: perhaps in another container"]
        yield Finding("busy-cpu", summary, evidence, "stop them, or move them to other cores with taskset -p")


def busy_gpu(exam: Exam) -> Iterator[Finding]:
    used = exam.system.gpus[: 1 if exam.ours else None] if exam.n_offloaded else ()
    evidence = [f"{gpu.name} was {gpu.busy_percent}% busy before we began" for gpu in used if gpu.busy_percent > 30]
    if evidence:
        fix = "stop the processes that nvidia-smi lists, or pick another GPU with CUDA_VISIBLE_DEVICES"
        yield Finding("busy-gpu", "another process is using the GPU", evidence, fix)


def throttling(exam: Exam) -> Iterator[Finding]:
    later, evidence = exam.later or exam.system, []
    if _cpu_works(exam) and (events := _growth(exam, "heat_events")):
        evidence.append(f"the CPU's count of slowdowns for heat rose by {events} during these runs")
    if _cpu_works(exam) and later.clock_share < 0.7:
        evidence.append(f"the CPU's clock is capped at {later.clock_share:.0%} of its maximum")
    evidence += [f"{gpu.name} is slowed by {gpu.slowed_by}" for gpu in later.gpus if gpu.slowed_by and exam.n_offloaded]
    if evidence:
        fix = "plug in the power, choose the performance profile (powerprofilesctl set performance), check the cooling"
        yield Finding("throttling", "the hardware is held below its full clock", evidence, fix)


def paging(exam: Exam) -> Iterator[Finding]:
    weights = exam.plan.anatomy.model.n_bytes
    fix = "close other programs, or use a smaller -c or a smaller quantization"
    settle = "vmstat 1, with and without the model running: these counts are of the whole system"
    if (swapped := _growth(exam, "swapped_in_bytes")) > max(weights / 20, 64e6):
        evidence = [f"{size(swapped)} came back from swap during these runs"]
        yield Finding("swapping", "the system is short of memory, and swaps", evidence, fix)
    elif (read := _growth(exam, "disk_bytes")) > 3 * weights and exam.system.available_bytes < 2 * sum(exam.now.cpu):
        evidence = [f"{size(read)} was read from disk during these runs, for {size(weights)} of weights"]
        yield Finding("paging-from-disk", "the weights do not stay in memory", evidence, fix, settle=settle)
