import ctypes

import numpy as np
import pytest
import software_tiles

from workbench.backends.cpu.memory import allocate
from workbench.backends.cpu.team import as_words
from workbench.errors import InputError
from workbench.instruments.roof import measure_roof
from workbench.kernels.cpu import isa, library, roof


def run(make, constants, args, n_tasks):
    """What the kernel leaves in its scratch."""
    kernel, scratch, row = library.Kernel(make, isa.chosen(), constants), allocate(4096), np.array(as_words(args))
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(library.load([kernel])[kernel])
    entry(row.ctypes.data, 0, n_tasks, scratch.ctypes.data)
    return scratch


@pytest.mark.parametrize("prefetch", [False, True])
def test_the_reader_reads_every_word_once(prefetch):
    stream_words = 3 * roof.TASK_TURNS * isa.LANES
    data = np.random.default_rng(0).integers(1000, size=4 * stream_words, dtype=np.int32)
    assert run(roof.read, (4, prefetch), roof.Read(data, stream_words), 3).view(np.int32).sum() == data.sum()


def test_the_tile_unit_does_as_many_products_as_are_counted(monkeypatch):
    software_tiles.choose("amx", monkeypatch)
    sums = run(roof.multiply, (True,), roof.Multiply(np.full(1 << 14, 0x3F80, np.uint16)), 2)  # ones in bfloat16
    assert sums.sum() == 2 * 4 * roof.TASK_TURNS * isa.LANES * isa.chosen().accumulators


def test_the_multipliers_do_as_many_products_as_are_counted(monkeypatch):
    if isa.chosen().has_amx:
        monkeypatch.setenv("WORKBENCH_ISA", "avx512")
    n_products = roof.TASK_TURNS * isa.LANES * isa.chosen().accumulators
    assert run(roof.multiply, (False,), roof.Multiply(np.ones(1 << 13, np.float32)), 1).sum() == n_products
    sums = run(roof.multiply, (True,), roof.Multiply(np.ones(1 << 15, np.int8)), 1)
    assert sums.view(np.int16).sum() == 4 * n_products


def test_a_roof_names_its_threads():
    assert ", 1 thread: reads " in str(measure_roof(1))
    with pytest.raises(InputError, match="n_threads"):
        measure_roof(0)
