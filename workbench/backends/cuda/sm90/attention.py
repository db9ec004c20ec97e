"""Launches of sm90/attention.cu, for the model's paged KV cache and for arrays."""

from typing import NamedTuple

from workbench.backends.base import PAGE
from workbench.backends.cuda.compiler import Module
from workbench.backends.cuda.device import Device, GpuArray, Launch, ceil_div

HEAD_DIMS = (64, 128, 256)
TILE_QUERIES = 128
L2_SECTION_BYTES = 32 << 20  # of K and V that the running blocks read; L2 has 50 MB or more


def get_block_keys(head_dim: int) -> int:
    return 128 if head_dim <= 128 else 64


def get_attention_module(head_dim: int, is_bf16: bool, is_paged: bool) -> Module:
    keys = get_block_keys(head_dim)
    return Module.of("sm90/attention.cu", HEAD_DIM=head_dim, IS_BF16=is_bf16, IS_PAGED=is_paged, KEYS=keys)


class TensorView(NamedTuple):
    """16-bit elements as [sequence or page, token, head, dimension], with the first three strides in bytes."""

    array: GpuArray
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def encode(self, device: Device, box_rows: int) -> tuple[int, ...]:
        # The stride of an axis of length 1 is arbitrary, but the driver validates it.
        strides = [self.strides[axis] if self.shape[axis] > 1 else 16 for axis in (1, 2, 0)]
        sizes = [self.shape[axis] for axis in (3, 1, 2, 0)]
        return device.encode_tensor_map(self.array, sizes, strides, (64, box_rows, 1, 1), is_swizzled=True)


class PrefillProblem(NamedTuple):
    """With a paged KV cache, `query_count` and `key_count` are upper bounds."""

    sequence_count: int
    query_count: int
    key_count: int
    head_count: int
    group_size: int
    head_dim: int
    scale: float  # includes log2(e)
    window_left: int
    window_right: int

    @property
    def tile_count(self) -> int:
        return self.sequence_count * self.head_count * ceil_div(self.query_count, TILE_QUERIES)

    def prefers_sm90(self, device: Device) -> bool:
        """The general kernel is 2.5 times slower, but splits long keys among blocks and packs a group's heads."""
        if not (device.uses_sm90 and self.head_dim in HEAD_DIMS and 0 < self.scale < 1e6 and self.key_count):
            return False
        row_capacity = TILE_QUERIES * max(self.tile_count, device.n_multiprocessors if self.key_count > 512 else 0)
        return 3 * self.sequence_count * self.head_count * self.query_count >= row_capacity

    def build_launch(
        self,
        device: Device,
        qkv: list[TensorView],
        out: GpuArray,
        tile_counter: GpuArray,
        is_bf16: bool = False,
        spans: GpuArray = None,
        pages: GpuArray = None,
    ) -> Launch:
        is_paged, block_keys = pages is not None, get_block_keys(self.head_dim)
        q, k, v = qkv
        box_rows = PAGE if is_paged else block_keys
        maps = (q.encode(device, TILE_QUERIES), k.encode(device, box_rows), v.encode(device, box_rows))
        section_heads = max(1, L2_SECTION_BYTES // (4 * self.key_count * self.head_dim)) * self.group_size
        problem = (
            spans,
            pages,
            out,
            tile_counter,
            self.sequence_count,
            self.query_count,
            self.key_count,
            self.head_count,
            self.group_size,
            min(section_heads, self.sequence_count * self.head_count),
            self.window_left,
            self.window_right,
            self.scale,
        )
        return Launch(
            get_attention_module(self.head_dim, is_bf16, is_paged),
            "attend_sm90",
            grid=(min(device.n_multiprocessors, self.tile_count),),
            threads=384,
            arguments=(*maps, problem),
            shared_bytes=2 * self.head_dim * (TILE_QUERIES + 4 * block_keys) + 512,
        )
