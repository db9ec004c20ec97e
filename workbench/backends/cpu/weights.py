"""Matrices repacked for the matmul kernel."""

from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cpu.memory import Arena, allocate, padded
from workbench.backends.cpu.team import Stage, Team
from workbench.formats.header import Tensor
from workbench.formats.quants import held_as
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import Layout
from workbench.kernels.cpu.library import Kernel
from workbench.kernels.cpu.repack import Repack, repack

PIECE_WEIGHTS = 16 << 20  # how much of the file is in memory beside its repacked copy
BYTES_PER_THREAD = 1 << 20


@dataclass(eq=False)
class Packed:
    # Live contexts on one model share its packed weights, which go with the last of them.
    in_use: ClassVar[WeakValueDictionary[Hashable, "Packed"]] = WeakValueDictionary()

    tensor: Tensor
    layout: Layout
    panels: NDArray[np.uint8]  # [panel][block][byte]
    filled: bool = False

    @classmethod
    def of(cls, tensor: Tensor, arena: Arena) -> "Packed":
        """Room for the tensor, which `fill` then writes. Rows and columns are padded with zeros to whole chunks."""
        layout, key = Layout.of(held_as(tensor.type)), (tensor.file, tensor.offset, tensor.shape)
        shape = padded(tensor.n_rows) // LANES, padded(tensor.shape[-1]) // layout.block_columns, layout.block_bytes
        return cls.in_use.get(key) or cls.in_use.setdefault(key, cls(tensor, layout, arena.take(shape)))

    def repacker(self, isa: Isa) -> Kernel:
        return Kernel(repack, isa, (held_as(self.tensor.type),))

    @property
    def piece_rows(self) -> int:
        return LANES * max(1, PIECE_WEIGHTS // (LANES * self.tensor.shape[-1]))

    def pieces(self, read_buffer: NDArray[np.uint8]) -> Iterator[Repack]:
        """Each piece is valid until the next one is read."""
        tensor, n_rows, n_columns = self.tensor, self.tensor.n_rows, self.tensor.shape[-1]
        for start, end in pairwise(sorted({*range(0, n_rows, self.piece_rows), n_rows - n_rows % LANES, n_rows})):
            if held_as(tensor.type) == tensor.type:
                rows = tensor.read_rows(slice(start, end), read_buffer)
            else:
                rows = tensor.values(slice(start, end)).astype(np.float16).view(np.uint8)
            if len(rows) % LANES or n_columns % CHUNK:
                rows = np.pad(rows, [(0, -len(rows) % LANES), (0, -n_columns % CHUNK * rows.shape[1] // n_columns)])
            yield Repack(rows, rows.shape[1], self.panels[start // LANES :], self.panels.shape[1])


def fill(matrices: list[Packed], isa: Isa, n_threads: int) -> None:
    # One mapped buffer: it is faulted in once, and unlike malloc's memory it goes back to the system afterwards.
    piece_bytes = (min(each.piece_rows, each.tensor.n_rows) * each.tensor.row_bytes for each in matrices)
    read_buffer = allocate(max(piece_bytes, default=0), np.uint8)
    for packed in matrices:
        for piece in () if packed.filled else packed.pieces(read_buffer):
            stage = Stage(packed.repacker(isa), piece, factor=len(piece.rows) // LANES)
            n_useful = min(n_threads, 1 + piece.rows.nbytes // BYTES_PER_THREAD)
            with closing(Team(isa, [stage], n_useful)) as team:
                team.run(n_useful)
        packed.filled = True
