"""Runs a table of kernel calls on many threads, with no Python between them.

A thread draws a ticket, which stands for a few of a stage's tasks, and a stage starts when the tasks before it are
done. Drawing is one addition, so threads that arrive together never have to try again. Nobody waits for a thread,
only for work, so a thread that is slow, late or not running at all costs no more than the tasks it holds. A task's
result does not depend on who does it.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from workbench.kernels.cpu.bridge import F32, I64, Body, compiled, traced
from workbench.kernels.cpu.isa import Isa
from workbench.kernels.cpu.vector import TYPES, Emitter, Ptr, Vec

SPINS_BEFORE_YIELD = 2_000  # tens of microseconds; after that, the thread we wait for may need our core
SPINS_BEFORE_SLEEP = 10_000  # a few milliseconds with the yields: enough to bridge the Python between two steps

# A row of the table. A stage has FACTOR times as many tasks as the number whose address is in COUNT.
FUNCTION, COUNT, FACTOR, WAITS, ARGUMENTS = range(5)
TICKETS, FINISHED_AT, ROW_WORDS = 24, 25, 32  # what threads write has a cache line to itself, here and below
# The words that threads share.
OPEN_JOB, N_JOBS, N_INSIDE, N_THREADS, FIRST_STAGE, LAST_STAGE, TIMED, DISMISSED = range(8)
DONE, CONTROL_WORDS = 16, 32


class Team(NamedTuple):
    control: I64
    table: I64
    yield_function: int


def _load(v: Emitter, word: Ptr) -> Vec:
    return Vec(v, v.builder.load_atomic(word.address, "seq_cst", 8))


def _follow(v: Emitter, address: Vec) -> Vec:
    return Ptr(v, v.builder.inttoptr(address.value, TYPES["i64"].as_pointer()), "i64")[0]


def _atomic(v: Emitter, operation: str, word: Ptr, value: Vec) -> Vec:
    return Vec(v, v.builder.atomic_rmw(operation, word.address, value.value, "seq_cst"))


def _call(v: Emitter, address: Vec, *args: Any) -> None:
    values = [arg.address if isinstance(arg, Ptr) else arg.value for arg in args]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    v.builder.call(v.builder.inttoptr(address.value, kind.as_pointer()), values)


def _stamp(v: Emitter, word: Ptr) -> None:
    word.store(v.call("llvm.readcyclecounter", TYPES["i64"]))


def _relax(v: Emitter, spins: Vec, yield_function: Vec) -> Vec:
    if v.isa.is_x86:
        v.call("llvm.x86.sse2.pause", ir.VoidType())
    with v.when(spins > SPINS_BEFORE_YIELD):
        _call(v, yield_function)
    return spins + 1


def ticket_tasks(ticket: int, n_tasks: int, n_threads: int) -> tuple[int, int]:
    """Rounds of one ticket for each thread: large first, to stream through memory; small last, to finish together."""
    begin, shares = 0, 2 * n_threads - 1
    while True:
        size = (n_tasks - begin + shares - 1) // shares
        if ticket < n_threads or not size:
            return min(begin + ticket * size, n_tasks), min(begin + (ticket + 1) * size, n_tasks)
        begin, ticket = min(begin + n_threads * size, n_tasks), ticket - n_threads


def scheduler(isa: Isa) -> Body:
    """Thread 0 opens a job and returns when it is done. The others help with jobs until none comes for a while."""
    load, tasks_of = traced(isa, _load, returns="int64"), compiled(ticket_tasks)
    add, put = (traced(isa, _atomic, operation, returns="int64") for operation in ("add", "xchg"))
    call, relax = traced(isa, _call), traced(isa, _relax, returns="int64")
    stamp, follow = traced(isa, _stamp), traced(isa, _follow, returns="int64")

    @compiled
    def work(a: Team, scratch: F32) -> int:
        n_before = 0
        for stage in range(a.control[FIRST_STAGE], a.control[LAST_STAGE]):
            row, spins = a.table + stage * ROW_WORDS, 0
            while row[WAITS] and load(a.control + DONE) < n_before:
                spins = relax(spins, a.yield_function)
            n_tasks = follow(row[COUNT]) * row[FACTOR]  # only now: an earlier stage may have written it
            end = n_done = 0
            while end < n_tasks:
                begin, end = tasks_of(add(row + TICKETS, 1), n_tasks, a.control[N_THREADS])
                if begin < end:
                    call(row[FUNCTION], row + ARGUMENTS, begin, end, scratch)
                n_done += end - begin
            if n_done:
                if a.control[TIMED]:
                    stamp(row + FINISHED_AT)
                add(a.control + DONE, n_done)
            n_before += n_tasks
        return n_before

    @compiled
    def lead(a: Team, scratch: F32) -> None:
        for stage in range(a.control[FIRST_STAGE], a.control[LAST_STAGE]):
            a.table[stage * ROW_WORDS + TICKETS] = 0
        a.control[DONE] = spins = 0
        a.control[N_JOBS] += 1
        put(a.control + OPEN_JOB, a.control[N_JOBS])
        n_tasks = work(a, scratch)
        put(a.control + OPEN_JOB, 0)
        while load(a.control + DONE) < n_tasks or load(a.control + N_INSIDE):  # then nobody reads the table any more
            spins = relax(spins, a.yield_function)

    def serve(a: Team, thread: int, _: int, scratch: F32) -> None:
        if thread == 0:
            lead(a, scratch)
            return
        helped = spins = 0
        while spins < SPINS_BEFORE_SLEEP and not load(a.control + DISMISSED):
            job = load(a.control + OPEN_JOB)
            if job and job != helped:
                add(a.control + N_INSIDE, 1)
                if load(a.control + OPEN_JOB) == job and thread < a.control[N_THREADS]:
                    work(a, scratch)
                    spins = 0
                add(a.control + N_INSIDE, -1)
                helped = job
            spins = relax(spins, a.yield_function)

    return serve
