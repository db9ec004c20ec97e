"""A GPU made of the host, for tests only: the part of CuPy and of the driver that the back end calls.

Everything above that, from the real .cu sources to the bytes of the launch arguments, is the product's own.
"""

import contextlib
import ctypes
import hashlib
import platform
import re
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from workbench.backends.cuda import compiler, device

HERE = Path(__file__).parent
HOST_HEADERS = ("primitives.cuh", "sm90/primitives.cuh", "runtime.h")
FENCE = 4096  # bytes of NaN on each side of an allocation, which no kernel may change
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
FLAGS += ["-mf16c"] * (platform.machine() == "x86_64")


class Toolchain:
    """Builds each distinct source once."""

    def __init__(self, folder):
        self.folder, self.library = folder, folder / "runtime.so"
        runtime_sources = [HERE / "runtime.cpp", HERE / "hopper.cpp"]
        if not self.library.exists():  # a worker process shares its parent's
            subprocess.run(["g++", *FLAGS, "-std=c++20", "-O3", *runtime_sources, "-o", self.library], check=True)
        self.runtime = ctypes.CDLL(str(self.library))
        self.runtime.launch.restype = ctypes.c_char_p
        self.runtime.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 6

    def build(self, module, sources):
        sources = sources | {name: (HERE / name).read_bytes() for name in HOST_HEADERS}

        def expanded(text):  # each header is included once
            return re.sub(rb'#include "(.*)"', lambda match: expanded(sources.pop(match[1].decode(), b"")), text)

        text = expanded(module.source).replace(b"#pragma once", b"").decode()
        for bounds, name in re.findall(r"^KERNEL\(([^,)]*).*?\) (\w+)", text, re.MULTILINE):
            text += f'extern "C" void run_{name}(void** at) {{ call({name}, at); }}\n'
            text += f'extern "C" int threads_{name}() {{ return {bounds}; }}\n'
            text += f'extern "C" int slots_{name}() {{ return count_slots({name}); }}\n'
        target = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
        if not target.exists():
            command = ["g++", *FLAGS, "-w", "-fsanitize=alignment", "-c", "-xc++", "-", "-o", f"{target}.o"]
            subprocess.run(command, input=text.encode(), check=True)
            subprocess.run(["g++", "-shared", f"{target}.o", self.library, "-o", target], check=True)
        return bytes(target)


class Pointer(SimpleNamespace):
    def copy_from_device_async(self, source, size):
        ctypes.memmove(self.ptr, source.ptr, size)

    def memset_async(self, value, size):
        ctypes.memset(self.ptr, value, size)


class Array:
    """No more of cupy.ndarray than the back end uses. Like it, this cannot be read as a NumPy array."""

    def __init__(self, host):
        self._host, self.data = host, Pointer(ptr=host.ctypes.data)
        for name in ("shape", "strides", "dtype", "size", "itemsize", "nbytes", "ndim"):
            setattr(self, name, getattr(host, name))

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return Array(self._host[index])

    def __setitem__(self, index, other):
        self._host[index] = other._host

    def view(self, dtype):
        return Array(self._host.view(dtype))

    def reshape(self, *shape):
        return Array(self._host.reshape(*shape))

    def __dlpack_device__(self):
        return 2, 0

    def copy(self, order="C"):
        array = sys.modules["cupy"].empty(self.shape, self.dtype)
        array.set(self._host)
        return array

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype) and self._host.flags.c_contiguous
        self._host[...] = values

    def get(self, out=None):
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._host
        return out


class OutOfMemoryError(MemoryError):
    pass


class Gpu:
    """`log` has (kernel, whether it may start early) for each launch made from Python. A kernel takes a millisecond."""

    def __init__(self, toolchain, monkeypatch):
        self.toolchain, self.sources, self.capacity = toolchain, dict(compiler.sources()), 1 << 32
        self.properties = {"name": b"host stand-in", "major": 12, "minor": 0, "multiProcessorCount": 2}
        self.log, self.n_replays, self._functions, self._streams = [], 0, {}, []
        self._allocations, self._events, self._n_run = weakref.WeakValueDictionary(), weakref.WeakValueDictionary(), 0
        gpu = self

        class Device(contextlib.nullcontext):
            def __enter__(self):
                return SimpleNamespace(use=lambda: None)

        class Stream:
            def __init__(self, non_blocking=False):
                self.ptr, self.recording = id(self) if non_blocking else 0, None

            def __enter__(self):
                gpu._streams.append(self)

            def __exit__(self, *_):
                gpu._streams.pop()

            def synchronize(self):
                assert self.recording is None

            def begin_capture(self):
                assert self.ptr, "the default stream cannot be captured"
                self.recording = []

            def end_capture(self):
                recorded, self.recording = self.recording, None
                return SimpleNamespace(launch=lambda: gpu._replay(recorded))

        class Event:
            def __init__(self):
                self.ptr = id(self)
                gpu._events[self.ptr] = self

        class Module:
            def load(self, path):
                assert gpu._streams[-1].recording is None
                self.library = ctypes.CDLL(path.decode())

            def get_function(self, name):
                ptr = ctypes.cast(self.library[f"run_{name}"], ctypes.c_void_p).value
                facts = {fact: self.library[f"{fact}_{name}"]() for fact in ("threads", "slots")}
                gpu._functions.setdefault(ptr, SimpleNamespace(name=name, shared=48 << 10, **facts))
                return SimpleNamespace(ptr=ptr)

        self._streams.append(Stream())
        runtime = SimpleNamespace(
            getDevice=lambda: 0, getDeviceProperties=lambda _: self.properties, driverGetVersion=lambda: 13000,
            deviceSynchronize=lambda: None, memGetInfo=lambda: (self.capacity - self.used_bytes, self.capacity),
        )  # fmt: skip
        cuda = SimpleNamespace(
            runtime=runtime, Device=Device, Stream=Stream, Module=Module, get_current_stream=lambda: self._streams[-1],
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError), Event=Event,
            get_elapsed_time=lambda start, end: end.milliseconds - start.milliseconds,
        )  # fmt: skip
        self.cupy = SimpleNamespace(
            __version__="stand-in", cuda=cuda, ndarray=Array, empty=self._empty, from_dlpack=lambda x: x.__dlpack__(),
            asnumpy=Array.get, get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
        )  # fmt: skip
        monkeypatch.setitem(sys.modules, "cupy", self.cupy)
        monkeypatch.setattr(driver, "cuLaunchKernelEx", self._launch)
        monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", self._encode_tensor_map)
        monkeypatch.setattr(driver, "cuEventRecordWithFlags", self._record)
        monkeypatch.setattr(driver, "cuFuncSetAttribute", self._allow_shared)
        monkeypatch.setattr(compiler.Module, "cubin", lambda module, _: toolchain.build(module, self.sources))
        device.gpu_device.cache_clear()
        toolchain.runtime.seed(0)

    def plant(self, file, old, new):
        """Put a bug into a kernel's source."""
        assert self.sources[file].count(old.encode()) == 1
        self.sources[file] = self.sources[file].replace(old.encode(), new.encode())

    @property
    def used_bytes(self):
        return sum(block.size - 2 * FENCE for block in self._allocations.values())

    def _empty(self, shape, dtype):
        assert self._streams[-1].recording is None
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self.used_bytes + size > self.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        block = np.full(size + 2 * FENCE, 0xFF, np.uint8)
        self._allocations[id(block)] = block
        return Array(block[FENCE:-FENCE].view(dtype).reshape(shape))

    def _allow_shared(self, function, attribute, size):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert size <= (227 if self.properties["major"] == 9 else 99) << 10
        self._functions[function].shared = size
        return (driver.CUresult.CUDA_SUCCESS,)

    def _encode_tensor_map(self, dtype, rank, address, sizes, strides, box, element_strides, _, swizzle, *options):
        """Checks what the driver documents, and returns the `TensorMap` of runtime.h."""
        sizes, strides, box = ([int(value) for value in values] for values in (sizes, strides, box))
        element_bytes, is_swizzled = int(dtype.name[-2:]) // 8, swizzle.name.endswith("128B")
        assert rank == len(sizes) == 4 and (is_swizzled or swizzle.name.endswith("NONE"))
        assert address % 16 == 0 and all(0 < size <= 1 << 32 for size in sizes)
        assert all(stride % 16 == 0 and 0 < stride < 1 << 40 for stride in strides)
        assert max(box) <= 256 and box[3] == 1 and box[0] * element_bytes % 16 == 0
        assert not is_swizzled or box[0] * element_bytes == 128
        words = (ctypes.c_int64 * 16)(address, *sizes, *strides, *box[:3], element_bytes, is_swizzled)
        return driver.CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: ctypes.addressof(words))

    def _launch(self, config, function, address, extra):
        known, stream = self._functions[function], self._streams[-1]
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        assert min(grid) > 0 and max(grid[1:]) < 65_536 and config.sharedMemBytes <= known.shared
        assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (known.threads, 1, 1)
        assert int(config.hStream) == stream.ptr
        early, cluster_size = False, 1
        for attribute in config.attrs[: config.numAttrs]:
            if attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
                cluster_size = attribute.value.clusterDim.z
            else:
                early = bool(attribute.value.programmaticStreamSerializationAllowed)
        assert cluster_size <= 8 and grid[2] % cluster_size == 0
        self.log.append((known.name, early))
        # The driver copies the arguments during the call, and a graph keeps that copy.
        block = np.frombuffer(ctypes.string_at(address, 8 * known.slots), np.int64).copy()
        block[: block.tolist().index(0)] += block.ctypes.data - address
        launch = partial(self._execute, function, block, *grid, known.threads, config.sharedMemBytes, cluster_size)
        launch() if stream.recording is None else stream.recording.append(launch)
        return (driver.CUresult.CUDA_SUCCESS,)

    def _record(self, event, stream, flags):
        assert stream == self._streams[-1].ptr and flags == driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        self._streams[-1].recording.append(lambda: setattr(self._events[event], "milliseconds", self._n_run))
        return (driver.CUresult.CUDA_SUCCESS,)

    def _replay(self, recorded):
        self.n_replays += 1
        for launch in recorded:
            launch()

    def _execute(self, function, block, *sizes):
        self._n_run += 1
        failure = self.toolchain.runtime.launch(function, block.ctypes.data, *sizes)
        assert not failure, f"{self._functions[function].name}: {failure.decode()}"
        fence = b"\xff" * FENCE
        for held in self._allocations.values():
            assert held[:FENCE].tobytes() == fence == held[-FENCE:].tobytes(), "a write beyond an allocation"
