"""workbench audit [FILE ...]"""

import argparse
import re

from workbench.gpu.audit import audit_file, audit_ours, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="a .cu or .cubin file (default: our own kernels)")
    parser.add_argument(
        "--arch", type=architecture, default="90", help="what to compile for, such as sm_90a (default: sm_90)"
    )


def architecture(text: str) -> str:
    if not (match := re.fullmatch(r"(?:sm_)?([0-9]+[af]?)", text)):
        raise ValueError(text)
    return match[1]


def run(args: argparse.Namespace) -> int:
    arch_number = int(args.arch.rstrip("af"))
    if args.files:
        kernels = [kernel for path in args.files for kernel in audit_file(path, args.arch)]
    else:
        kernels = audit_ours(arch_number)
    print(report(kernels))
    # Ours may all be launched early, so each must wait.
    failing = ("HAZARD", "no wait") if arch_number >= 90 and not args.files else ("HAZARD",)
    return int(any(kernel.verdict in failing for kernel in kernels))
