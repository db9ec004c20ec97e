import textwrap

import pytest

from workbench.llama_cpp.buffers import Buffer, sum_buffer_bytes

LOAD = "llama_model_loader: loaded meta data with 30 key-value pairs and 292 tensors from m.gguf (version GGUF V3)\n"
WEIGHTS = """\
load_tensors:   CPU_Mapped model buffer size =   100.00 MiB
load_tensors:   CPU_Mapped model buffer size =   100.00 MiB
load_tensors:   CPU_Mapped model buffer size =    50.00 MiB
load_tensors:   CPU_REPACK model buffer size =     6.00 MiB
"""
RESERVATION = """\
sched_reserve: reserving ...
sched_reserve:      CUDA0 compute buffer size =    40.00 MiB
sched_reserve:  CUDA_Host compute buffer size =     2.00 MiB
"""
CONTEXT = f"""\
llama_context: n_ctx         = 4096
llama_context:        CPU  output buffer size =     1.00 MiB
llama_kv_cache:        CPU KV buffer size =    32.00 MiB
llama_kv_cache:        CPU KV buffer size =     0.38 MiB
llama_memory_recurrent:        CPU RS buffer size =    19.00 MiB
{RESERVATION}"""
LOG = LOAD + WEIGHTS + CONTEXT
EXPECTED_MIB = {"model": 256, "KV": 32.38, "recurrent": 19, "compute": 42, "output": 1}
EQUIVALENT_LOGS = {
    "one load": LOG,
    "timestamps and colours": textwrap.indent(LOG, "\x1b[34m0.01.234.567\x1b[0m \x1b[32mI \x1b[0m"),
    "decimal commas": LOG.replace(".00", ",00").replace(".38", ",38"),
    "repeated reservation": LOG + RESERVATION,
    "reservation on fewer devices": LOG.replace("CUDA0", "CUDA1") + RESERVATION,
    "repeated reservation without a heading": (LOG + RESERVATION).replace("sched_reserve: reserving ...\n", ""),
    "dry run": LOG.replace("40.00", "9000.00") + LOG,
    "smaller second context": LOG + CONTEXT.replace("32.00", "8.00"),
    "metadata value": LOG + "print_info: general.name = x: CPU KV buffer size = 9.00 MiB\n",
    "closing check": LOG + "~llama_context: CPU compute buffer size is 2.0000 MiB, matches expectation of 2.0000 MiB\n",
    "unlabelled weights": LOG.replace(" model buffer", " buffer"),
}


@pytest.mark.parametrize("case", EQUIVALENT_LOGS)
def test_sum_buffer_bytes_counts_each_buffer_once(case):
    assert sum_buffer_bytes(EQUIVALENT_LOGS[case]) == {kind: round(mib * 2**20) for kind, mib in EXPECTED_MIB.items()}


def test_log_without_buffers_sums_to_zero():
    assert sum_buffer_bytes("") == dict.fromkeys(EXPECTED_MIB, 0)


@pytest.mark.parametrize("device", ["CPU", "CPU_Mapped", "CPU_REPACK", "AMX", "BLAS", "CUDA_Host", "Vulkan_Host"])
def test_host_buffer_types(device):
    assert Buffer(device, "model", 1, "").on_host


@pytest.mark.parametrize("device", ["RPC0[localhost:50052]", "RPC[cpu_Host:1]", "CUDA0_Split", "MTL0_Mapped"])
def test_device_buffer_types(device):
    assert not Buffer(device, "model", 1, "").on_host
