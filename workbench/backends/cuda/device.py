"""One GPU: its memory and streams through CuPy, and launches through the driver, which alone can ask for PDL."""

import copy
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from workbench.backends.cuda.compiler import PROBE, SM90_PROBE, Module, checked
from workbench.errors import BackendError

type GpuArray = Any  # a CuPy array
ROOF_BYTES, ROOF_MULTIPLIES = 2 << 30, 2048  # far beyond any L2 cache; a few milliseconds


class NoGpuError(BackendError):
    """This machine is not set up for CUDA at all, which `backend="auto"` need not remark on."""


class Launch(NamedTuple):
    """An argument is an int, a float, an array, None for a null pointer, or a tuple for a struct of 8-byte members."""

    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0
    cluster_size: int = 1  # blocks that are adjacent in z


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Device:
    """CuPy's current device, unless an `index` is given. Call its methods inside `active()`."""

    def __init__(self, index: int | None = None) -> None:
        try:
            import cupy
            from cuda.bindings import driver
        except ImportError as error:
            raise NoGpuError(
                f"the GPU needs CuPy and cuda-bindings ({' '.join(str(error).split())[:80]}); "
                "install gguf-workbench[cuda13], or [cuda12] for a driver older than 580"
            ) from None
        try:
            self.index = cupy.cuda.runtime.getDevice() if index is None else index
            properties = cupy.cuda.runtime.getDeviceProperties(self.index)
        except RuntimeError as error:
            raise NoGpuError(
                f"no NVIDIA GPU with a driver new enough for this CuPy was found ({error}); see what nvidia-smi says"
            ) from None
        self.cupy, self._driver = cupy, driver
        self.name: str = properties["name"].decode()
        self.arch: int = 10 * properties["major"] + properties["minor"]
        self.n_multiprocessors: int = properties["multiProcessorCount"]
        self.driver_version: int = cupy.cuda.runtime.driverGetVersion()
        if self.arch < 80:
            raise BackendError(f"{self.name} is too old: it is sm_{self.arch}, and the kernels need sm_80 (Ampere)")
        # A graph can hold a dependent launch from CUDA 12.3 on.
        self.pdl = self.arch >= 90 and self.driver_version >= 12_030 and os.environ.get("WORKBENCH_PDL") != "0"
        self.uses_sm90 = self.arch == 90 and os.environ.get("WORKBENCH_SM90") != "0"
        self._modules: dict[Module, Any] = {}
        self._functions: dict[tuple[Module, str], int] = {}
        self._shared_limits: dict[int, int] = {}
        self.verified_tests: set[tuple[str, ...]] = set()

    @contextmanager
    def active(self, stream: Any = None) -> Iterator[None]:
        with self.cupy.cuda.Device(self.index) as device, stream or self.cupy.cuda.get_current_stream():
            device.use()  # `with` skips this for device 0, and would leave a new thread without the driver's context
            try:
                yield
            except self.cupy.cuda.memory.OutOfMemoryError as error:
                raise BackendError(
                    f"{self.name} is out of memory; lower n_gpu_layers, n_ctx or n_ubatch ({error})"
                ) from None

    def new_stream(self) -> Any:
        with self.active():
            return self.cupy.cuda.Stream(non_blocking=True)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> GpuArray:
        return self.cupy.empty(shape, dtype)

    def upload(self, values: ArrayLike) -> GpuArray:
        values = np.ascontiguousarray(values)
        array = self.empty(values.shape, values.dtype)
        array.set(values)  # unlike cupy.asarray, this pins no host memory
        return array

    def allocate_counter(self) -> GpuArray:
        """One zeroed 32-bit word, in order with the current stream."""
        counter = self.empty(1, np.uint32)
        counter.data.memset_async(0, counter.nbytes)
        return counter

    def encode_tensor_map(
        self, array: GpuArray, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int], is_swizzled: bool
    ) -> tuple[int, ...]:
        """A kernel argument for TMA copies. `sizes` and `box` are innermost first.

        They count 16-bit elements with the 128-byte swizzle, and otherwise 64-bit ones, which allow the widest box.
        """
        driver = self._driver
        types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
        result = driver.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if is_swizzled else types.CU_TENSOR_MAP_DATA_TYPE_UINT64,
            len(sizes),
            array.data.ptr,
            list(map(driver.cuuint64_t, sizes)),
            list(map(driver.cuuint64_t, byte_strides)),
            list(map(driver.cuuint32_t, box)),
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if is_swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return tuple((ctypes.c_int64 * 16).from_address(checked(result).getPtr()))

    def free_bytes(self) -> int:
        """Also hands what CuPy's pool holds unused back to the driver."""
        self.cupy.get_default_memory_pool().free_all_blocks()
        return int(self.cupy.cuda.runtime.memGetInfo()[0])

    def run(self, launches: Iterable[Launch]) -> None:
        """Queue kernels on the current stream. Each but the first may start while the one before it is running."""
        driver = self._driver
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = cluster.value.clusterDim.y = 1
        config = driver.CUlaunchConfig()
        config.hStream = self.cupy.cuda.get_current_stream().ptr
        config.blockDimY = config.blockDimZ = 1
        for number, launch in enumerate(launches):
            config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
            config.blockDimX, config.sharedMemBytes = launch.threads, launch.shared_bytes
            cluster.value.clusterDim.z = launch.cluster_size
            attributes = [early] * (self.pdl and number > 0) + [cluster] * (launch.cluster_size > 1)
            config.attrs, config.numAttrs = attributes, len(attributes)
            parameters = _parameters(launch.arguments)
            checked(driver.cuLaunchKernelEx(config, self._function(launch), parameters.ctypes.data, 0))

    def capture(self, *groups: Sequence[Launch], events: Sequence[Any] = ()) -> Any:
        """The launches as a CUDA graph, with any events before, between and after the groups."""
        for launch in chain(*groups):
            self._function(launch)  # nothing may be loaded during the capture
        stream = self.cupy.cuda.get_current_stream()
        external = int(self._driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)  # or it would only order the nodes
        stream.begin_capture()
        try:
            for event, launches in zip_longest(events, groups):
                if event:
                    checked(self._driver.cuEventRecordWithFlags(event.ptr, stream.ptr, external))
                self.run(launches or ())
        finally:
            graph = stream.end_capture()
        return graph

    def seconds(self, *groups: Sequence[Launch]) -> list[float]:
        """Run the groups once, and time each. They go in one graph, so that the GPU never waits for Python."""
        events = [self.cupy.cuda.Event() for _ in range(len(groups) + 1)]
        graph = self.capture(*groups, events=events)
        graph.launch()
        self.synchronize()
        return [self.cupy.cuda.get_elapsed_time(*pair) / 1e3 for pair in pairwise(events)]

    def synchronize(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def roof(self) -> tuple[float, float]:
        """Bytes read and f16 operations in a second, measured now."""
        n_blocks, n_multiplies = 8 * self.n_multiprocessors, ROOF_MULTIPLIES
        with self.active(self.new_stream()):  # the default stream cannot be captured
            n_reads = max(1, min(ROOF_BYTES, self.free_bytes() // 2) // (4096 * n_blocks))
            data, out = self.empty(4096 * n_blocks * n_reads, np.uint8), self.empty(256 * n_blocks, np.float32)
            read = Launch(PROBE, "read_memory", (n_blocks,), 256, (data, n_reads, out))
            multiply = Launch(PROBE, "multiply_registers", (n_blocks,), 256, (n_multiplies, out))
            if self.arch == 90:  # a warp's part of one wgmma is 16 mma
                n_multiplies = 16 * (round_count := ceil_div(n_multiplies, 16))
                multiply = Launch(SM90_PROBE, "multiply_wgmma", (n_blocks,), 256, (round_count, out), 16_384)
            seconds = self.seconds(*[[read], [multiply]] * 4)
        n_ops = n_blocks * 8 * n_multiplies * 8 * (2 * 16 * 8 * 16)  # warps, rounds, mma, operations
        return data.nbytes / min(seconds[::2]), n_ops / min(seconds[1::2])

    def list_kernel_families(self) -> list["Device"]:
        """This GPU with the general kernels only, then with any of its own. The general ones run some shapes anyway."""
        general = copy.copy(self)
        general.uses_sm90 = False
        return [general, self] if self.uses_sm90 else [self]

    def _function(self, launch: Launch) -> int:
        if launch.module not in self._modules:
            module = self.cupy.cuda.Module()
            module.load(launch.module.cubin(self.arch))
            self._modules[launch.module] = module
        if (key := (launch.module, launch.kernel)) not in self._functions:
            self._functions[key] = self._modules[launch.module].get_function(launch.kernel).ptr
        function = self._functions[key]
        if launch.shared_bytes > self._shared_limits.get(function, 48 << 10):
            attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(self._driver.cuFuncSetAttribute(function, attribute, launch.shared_bytes))
            self._shared_limits[function] = launch.shared_bytes
        return function


@functools.cache
def gpu_device(index: int) -> Device:
    """One that keeps its loaded kernels from call to call."""
    return Device(index)


def _parameters(arguments: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    """The address of each argument, a null, then the arguments in 8-byte slots.

    The driver copies as many bytes as the parameter has, and a little-endian slot begins with the narrower value.
    """
    starts, slots = [], list[int]()
    for argument in arguments:
        starts.append(len(arguments) + 1 + len(slots))
        for value in argument if isinstance(argument, tuple) else (argument,):
            if isinstance(value, float):
                value = int(np.float32(value).view(np.uint32))
            slots.append(value if isinstance(value, int) else 0 if value is None else value.data.ptr)
    block = np.array([*starts, 0, *slots], np.int64)
    block[: len(starts)] = block.ctypes.data + 8 * block[: len(starts)]
    return block
