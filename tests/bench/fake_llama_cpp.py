"""A fake llama-bench or llama-batched-bench. Usage: fake_llama_cpp.py NAME STATE_DIRECTORY ARGUMENTS..."""

import json
import os
import sys
import time
from pathlib import Path

name, state_directory, *arguments = sys.argv[1:]
options = json.loads(Path(state_directory, "options.json").read_text())


def get_value(flag):
    return arguments[arguments.index(flag) + 1]


def run_batched_bench():
    runs_path = Path(state_directory, "runs.jsonl")
    with runs_path.open("a") as file:
        print(json.dumps({"pid": os.getpid(), "arguments": arguments}), file=file)
    run_count = len(runs_path.read_text().splitlines())
    if run_count == options.get("hanging_run"):
        time.sleep(180)  # longer than `wait_until` waits
    if run_count == options.get("overwriting_run"):
        Path(options["target"]).write_bytes(Path(options["source"]).read_bytes())
    if allocation := b"x" * options.get("resident_bytes", 0):
        while not Path(state_directory, "polled").exists():
            time.sleep(0.01)
        del allocation
    print(options.get("log", ""), file=sys.stderr)
    print("| PP | TG | B | S_PP t/s | S_TG t/s |")
    if run_count > options.get("silent_run_count", 0):
        print(f"| {get_value('-npp')} | {get_value('-ntg')} | {get_value('-npl')} | 80.00 | 5.00 |")


if "--help" in arguments:
    print("-fa, --flash-attn [on|off|auto]")
elif "--version" in arguments:
    print(options.get("version", "version: 9001 (abc1234)"), file=sys.stderr)
elif "--list-devices" in arguments:
    print("Available devices:\n  Vulkan0: Test GPU (8192 MiB, 8000 MiB free)")
elif name == "llama-bench":
    row = {"build_commit": "abc1234", "build_number": 9001, "gpu_info": "Test GPU", "backends": "Vulkan"}
    print(json.dumps([row], indent=2))
else:
    run_batched_bench()
