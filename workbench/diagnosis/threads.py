"""The search for the best thread counts, and the reason why they are the best."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.bench.trial import as_flags
from workbench.diagnosis.exam import PHASES, REAL_GAIN, Exam
from workbench.diagnosis.findings import Finding, rate

SETTING = {"prefill": "n_threads_batch", "decode": "n_threads"}


def thread_count(exam: Exam) -> Iterator[Finding]:
    if exam.ours and exam.n_offloaded >= exam.plan.n_layers:
        return  # no thread has anything to do
    findings: dict[str, Finding] = {}
    settings = {name: getattr(exam.trial, name) for name in SETTING.values()}  # both, since -t alone sets -tb too
    try:
        _search_phases(exam, findings, settings)
    finally:  # an interrupt during the second phase keeps the first one's result
        exam.adopt(settings if findings else {})
        for finding in findings.values():
            yield replace(finding, fix=finding.fix + as_flags(settings), settings=settings)


def _search_phases(exam: Exam, findings: dict[str, Finding], settings: dict[str, int]) -> None:
    """Update `findings` and `settings` after each phase."""
    share = exam.share
    for phase, part in zip(reversed(PHASES), (0.45, 0.9), strict=True):
        given = getattr(exam.trial, SETTING[phase])
        too_many = given > exam.system.max_threads
        exam.share = share * part * (0.7 if too_many else 1)  # then the comparison matters more than the search
        speeds = _search(exam, phase)
        exam.share = share
        best = max(speeds, key=speeds.__getitem__, default=given)
        usual = exam.system.usual_threads
        if not speeds.get(best) or speeds[best] < 1.1 * speeds.get(usual, 0):
            best = usual  # one sample cannot split a near tie
        promising = best != given and speeds.get(best, 0) > REAL_GAIN * speeds.get(given, 0)
        if not promising and _n_free(exam) < given <= usual:  # beside a neighbour, one sample may have been lucky
            best, promising = _n_free(exam), True
        if not too_many and not promising:
            continue
        gain = exam.compare(phase, _both(best), **_both(given))
        if too_many or (gain and gain.beyond_noise):
            name, summary, fix = _reason(exam, given, best)
            earlier = findings.get(name) or Finding(name, summary, [_cores(exam)], fix)
            evidence = [*earlier.evidence, _tried(phase, speeds)] if speeds else earlier.evidence
            gains = [*earlier.gains, gain] if gain else earlier.gains
            findings[name] = replace(earlier, evidence=evidence, gains=gains)
            settings[SETTING[phase]] = best


def _n_free(exam: Exam) -> int:
    return max(1, exam.system.usual_threads - round(exam.n_taken + 0.25))


def _both(n_threads: int) -> dict[str, int]:
    """A probe has one phase, but its warm-up may have the other, which must not crawl."""
    return dict.fromkeys(SETTING.values(), n_threads)


def _search(exam: Exam, phase: str) -> dict[int, float]:
    """Start at 1 and double, stopping also at the machine's own counts, until more threads are clearly slower."""
    system, given, n_tokens = exam.system, getattr(exam.trial, SETTING[phase]), exam.n_tokens(phase)
    counts = {2**power for power in range(system.max_threads.bit_length())}
    counts |= {system.usual_threads, system.n_cores, *system.node_cores, system.max_threads, _n_free(exam), given}
    speeds: dict[int, float] = {}
    for count in sorted(count for count in counts if count <= system.max_threads):
        if speeds and count != given and 2 * [*speeds.values()][-1] < max(speeds.values()):
            continue
        # A few threads of many get less to do, or they would use up the time.
        work = max(min(n_tokens, 16 if phase == "prefill" else 2), n_tokens * min(1, 2 * count / system.usual_threads))
        if run := exam.run(phase, exam.probe(phase, int(work), **_both(count))):
            speeds[count] = run.speed
    return speeds


def _tried(phase: str, speeds: dict[int, float]) -> str:
    each = (f"{count}: {rate(speed) if speed else 'did not finish'}" for count, speed in speeds.items())
    return f"{phase} tokens/s by threads: {', '.join(each)}"


def _reason(exam: Exam, given: int, best: int) -> tuple[str, str, str]:
    """The finding's id and summary, and what its fix says before the flags."""
    system = exam.system
    if best > given:
        return "too-few-threads", f"the work runs on only {given} of the {system.n_cores} cores", ""
    if given > system.max_threads:
        room = f"a quota of {system.quota:g}" if system.quota < system.n_cpus else system.n_cpus
        cpus = f"{room} CPU{'s' * (min(system.quota, system.n_cpus) != 1)}"
        return "thread-oversubscription", f"{given} threads take turns on {cpus}", ""
    if given > system.n_cores:
        return "thread-oversubscription", f"{given} threads share {system.n_cores} physical cores", ""
    if exam.n_taken:
        return "busy-cpu", "threads wait for cores that other processes hold", "while they run, "
    if best <= system.n_fast_cores < given:
        return "efficiency-cores", f"threads on efficiency cores hold up the {system.n_fast_cores} fast ones", ""
    if len(system.node_cores) > 1 and best <= max(system.node_cores) < given:
        return "numa", f"{given} threads span memory nodes", "numactl --cpunodebind=0 --membind=0, with "
    return "thread-oversubscription", f"{given} threads spend more time waiting for each other than {best} do", ""


def _cores(exam: Exam) -> str:
    system = exam.system
    quota = f", within a cgroup quota of {system.quota:g}" * (system.quota < system.n_cpus)
    return f"CPUs that this process may use: {system.n_cpus} logical, {system.n_cores} physical{quota}"
