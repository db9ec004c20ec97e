"""Compiles kernels to object files. `library.py` runs it as a program, with the kernels pickled on standard input.
It stores each object in the cache, and prints it as a line of base64.

In a process of its own, Numba's memory and settings stay out of the user's notebook, and an interrupt is harmless.
"""

import base64
import operator
import pickle
import sys
from functools import partial
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from workbench.kernels.cpu.bridge import compiled
from workbench.kernels.cpu.library import Kernel, target_machine
from workbench.storage import load_or_build

ROW, SCRATCH = types.CPointer(types.int64), types.CPointer(types.float32)
C_LIBRARY = ("memset", "memcpy", "memmove")


def allow_pointer_arithmetic() -> None:
    """`pointer + count`, as in C."""
    type_callable(operator.add)(lambda _: lambda p, n: p if isinstance(p, types.CPointer) else None)
    lower_builtin(operator.add, types.CPointer, types.Integer)(
        lambda _, builder, __, args: builder.gep(args[0], args[1:])
    )


def _unpacker(arguments: Any) -> Any:
    """Reads a NamedTuple of `arguments`' class from a row of int64."""
    numbers = {int: types.int64, float: types.float64}
    hints = get_type_hints(arguments, include_extras=True).values()
    kinds = [numbers.get(hint) or types.CPointer(getattr(types, hint.__metadata__[0])) for hint in hints]
    result = types.BaseTuple.from_types(kinds, arguments)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Without something aligned on the stack, the vectors that LLVM spills there straddle cache lines.
        aligned = builder.alloca(ir.IntType(8))
        aligned.align = 64
        builder.asm(ir.FunctionType(ir.VoidType(), [aligned.type]), "", "r", [aligned], side_effect=True)
        slots = [builder.gep(args[0], [ir.IntType(64)(index)]) for index in range(len(kinds))]
        pointers = [
            builder.bitcast(s, context.get_value_type(k).as_pointer()) for s, k in zip(slots, kinds, strict=True)
        ]
        return context.make_tuple(builder, result, [builder.load(pointer) for pointer in pointers])

    return intrinsic(lambda _, row: (result(row), emit))


def llvm_module(kernel: Kernel, machine: Any) -> Any:
    """`entry(row, begin, end, scratch)`, in a form that needs neither Python nor Numba."""
    body = kernel.make(kernel.isa, *kernel.constants)
    unpack, run = _unpacker(get_type_hints(body)["a"]), compiled(body)

    def entry(row: Any, begin: int, end: int, scratch: Any) -> None:
        run(unpack(row), begin, end, scratch)

    signature = types.void(ROW, types.int64, types.int64, SCRATCH)
    function = numba.cfunc(signature, error_model="numpy", _nrt=False)(entry)
    module = llvm.parse_assembly(function.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == function.native_name:
            symbol.name = "entry"
        elif not symbol.is_declaration:
            symbol.linkage = llvm.Linkage.internal
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration and not symbol.name.startswith(("llvm.", *C_LIBRARY)):
            raise RuntimeError(f"{kernel} needs {symbol.name}, which will not be there when it runs")
    return module


def compile_object(kernel: Kernel) -> bytes:
    machine = target_machine(kernel.isa)
    return bytes(machine.emit_object(llvm_module(kernel, machine)))


if __name__ == "__main__":
    allow_pointer_arithmetic()
    for requested, path in pickle.load(sys.stdin.buffer):
        print(base64.b64encode(load_or_build(path, partial(compile_object, requested))).decode())
