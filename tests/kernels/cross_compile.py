"""Run as a program: compiles kernels for an instruction set that this CPU may lack, and prints their assembly."""

import sys

import llvmlite.binding as llvm
from gguf import GGMLQuantizationType as Type
from numba.core import codegen

from workbench.kernels.cpu import attention, compiler, isa, matmul, pages, scheduler
from workbench.kernels.cpu.layout import Layout
from workbench.kernels.cpu.library import Kernel


def machine_for(chosen):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple, cpu = ("aarch64-linux-gnu", "generic") if chosen.name == "neon" else ("x86_64-linux-gnu", "haswell")
    return llvm.Target.from_triple(triple).create_target_machine(cpu, ",".join(f"+{name}" for name in chosen.features))


def module_for(kernel, machine):
    # Numba would go on to generate code for the host, which has no such instructions.
    codegen.JITCodeLibrary._finalize_specific = lambda library: None
    codegen.JITCodeLibrary.get_pointer_to_function = lambda library, name: library._ensure_finalized() or id(library)
    codegen.JITCPUCodegen.set_env = lambda codegen, name, environment: None
    module = compiler.llvm_module(kernel, machine)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


if __name__ == "__main__":
    (chosen,) = (each for each in isa.FASTEST_FIRST if each.name == sys.argv[1])
    machine = machine_for(chosen)
    compiler.allow_pointer_arithmetic()
    kernels = [Kernel(matmul.matmul, chosen, (Layout.of(Type.IQ4_XS),)), Kernel(scheduler.scheduler, chosen)]
    for kernel in [*kernels, Kernel(attention.attention, chosen, (pages.PageFormat("f16", "q4_0"),))]:
        print(machine.emit_assembly(module_for(kernel, machine)))
