import getpass
import json
import socket
from pathlib import Path

import pytest

from workbench.redaction import redact_text

DIRECTORIES = [
    "/mnt/c/Users/Bob Smith/",
    "/c/Users/erin/",
    "/nfs/home/carol/",
    "/var/home/dave/models/",
    "/gpfs/project 7/Smith, Ann (old)/llama.cpp builds/",
    "/Volumes/Ann's SSD/modèles/",
    "/home/ann.lee@corp.example/.cache/lm-studio/",
    "/mnt/c/Users/Bob\\ Smith/",
    "~/clients/acme/",
    "~ann/",
    "/mnt/James' disk  2/3/backup 12:30; -old/s/",
    "../ann/",
    "$HOME/acme/",
    "clients/acme/",
    "C:\\Users\\Sean O'Brien\\OneDrive - Acme Corp\\",
    "d:/ann lee/models/",
    "B:\\n8n\\ann lee\\",
    "C:\\Program Files (x86)\\ann/models\\",
    "\\\\nas-01\\home$\\Ann Lee\\",
    "\\\\wsl.localhost\\Ubuntu\\home\\ann\\",
    "\\\\?\\C:\\Users\\ann\\",
    "\\Users\\Ann Lee\\",
    "//nas/share/ann lee/",
    "%USERPROFILE%\\acme\\",
    "file:///C:/Users/Ann%20Lee/",
    "smb://nas/ann/",
]
CONTEXTS = [
    "{}",
    "llama-bench -m {} -t 4",
    "--model={},other.gguf",
    "| {} | 5 tokens/s |",
    '  File "{}", line 3, in <module>',
    "cannot open '{}': 3/41 layers and/or more",
    "loaded {} at 5 tokens/s (see {})",
    "[{}]",
]


@pytest.fixture(autouse=True)
def fake_identity(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/srv/max"))
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(socket, "gethostname", lambda: "box-7")


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_path_keeps_only_its_file_name(directory):
    path = f"{directory}m.Q4_0.gguf"
    for context in CONTEXTS:
        assert redact_text(context.replace("{}", path)) == context.replace("{}", "m.Q4_0.gguf")
    assert json.loads(redact_text(json.dumps({"model": path}))) == {"model": "m.Q4_0.gguf"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/max", "~"),
        ("cd /nfs/home/carol && ls", "cd ~ && ls"),
        ("in C:\\Users\\Bob Smith now", "in ~ now"),
        ("PosixPath('/mnt/c/Users/bob smith')", "PosixPath('~')"),
        ("/mnt/c/Users/Bob Sm...", "~"),
        ("/mnt/c/Users/Bob Smith/ is full", "…/ is full"),
        ("/opt/ann/bin/llama-bench -m /a/b/m.gguf", "llama-bench -m m.gguf"),
        ("/opt/ann/bin/llama-bench /a/b/m.gguf", "llama-bench m.gguf"),
        ("/a/ann/x.gguf,/b/bob/y.gguf", "x.gguf,y.gguf"),
        ("PATH=/a/ann/bin:/b/bob/sbin", "PATH=bin:sbin"),
        ("cc -I/home/ann/include", "cc -Iinclude"),
        ("'error:\\n/opt/ann/x.py'", "'error:\\nx.py'"),
        ('"\\/home\\/ann\\/m.gguf"', '"m.gguf"'),
        ("'/a/ann lee/my model.gguf'", "'my model.gguf'"),
        ("['/opt/ann/llama-bench', 'ann/m.gguf']", "['llama-bench', 'm.gguf']"),
        ("results/ann/runs.json", "runs.json"),
        ("File ~/acme/.venv/lib/x.py:12, in f()", "File x.py:12, in f()"),
        ("llama.cpp (/home/ann/llama.cpp/build)", "llama.cpp (build)"),
        ("llama.cpp (Ann Lee/build/bin) (-t 2), 3/4", "llama.cpp (bin) (-t 2), 3/4"),
        ("max@box-7:/scratch/max/x", "user@this-machine:x"),
    ],
)
def test_other_forms(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "max(a) is the max",
        "12 tokens/s, 3/41 layers, GB/s and/or t/s",
        "a / b / c, a //b, 1 /2",
        "(a)/(b)/(c), x[0]/y/z",
        "https://example.org/home/ann/m.gguf and 'https://example.org/a/m.gguf'",
        "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
        "/proc/sys/kernel/numa_balancing, POST /v1/chat/completions",
        "-ot 'blk\\.(1|2)\\.ffn_up=CPU'",
        "$\\frac{a}{b} \\\\ \\frac{c}{d}$",
        "</td></tr>",
        "see docs/gpu.md",
    ],
)
def test_text_without_a_private_path_is_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        'wb.load("unsloth/Qwen3-8B-GGUF:BF16/Qwen3-8B-BF16.gguf")',
        "huggingface.co/unsloth/X/resolve/main/x.gguf, hf://unsloth/X/x.gguf",
        "pip install git+https://github.com/a/b.git ssh://git@github.com/a/b git@github.com:a/b.git",
        "Client('tcp://127.0.0.1:8786')",
        "cmake -B build && ./build/bin/llama-bench -m m.gguf > /dev/stderr",
        "#!/usr/bin/env python",
        "cat /etc/os-release; ls /dev/dri/renderD128; /usr/local/cuda/bin/nvcc --version",
        "echo performance | sudo tee /sys/devices/system/cpu/cpu*/cpufreq/scaling_governor",
        "POST /api/generate",
        "~5/s, ~50/60 layers, $5/M/day",
        "n_bytes /1e9/seconds + size /1024/1024",
        r'print("Q:\nWhat?\nA:\n", "a:\tb\n", ".\n.\n")',
        r're.compile("\\d+\\.\\d+"), "\\.ffn_up\\.weight=CPU"',
        "use /exit or /clear to stop, and/or quit",
        "the /completion endpoint gives 5 tokens/sec",
        "ran in /tmp and got 5 GB/sec today",
    ],
)
def test_commands_code_and_public_names_are_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("saved to /tmp/x and measured prefill/decode speed", "saved to x and measured prefill/decode speed"),
        ("/home/ann/llama.cpp was built with CUDA/Vulkan.", "llama.cpp was built with CUDA/Vulkan."),
        ("/home/ann is where I/O happens", "~ is where I/O happens"),
        ("模型在/home/ann/m.gguf", "模型在m.gguf"),
        ("路径\uff1a/srv/ann/m.gguf", "路径\uff1am.gguf"),
        ("/mnt/c/Users/Jan van der Dijk/models", "models"),
        ("/srv/Research and Development/ann/models", "models"),
    ],
)
def test_prose_around_a_path_is_kept(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("</srv/ann/m.gguf>", "</m.gguf>"),
        ("[INFO]/srv/ann/m.gguf", "[INFO]/m.gguf"),
        ("-/srv/ann/m.gguf", "-/m.gguf"),
        ("$(pwd)/ann/m.gguf {root}/ann/m.gguf", "$(pwd)/m.gguf {root}/m.gguf"),
        ("cc -isystem/home/ann/include", "cc -isysteminclude"),
        ("sqlite:////home/ann/x.db", "x.db"),
        ("/proc/self/root/home/ann/x /dev/shm/ann/m.gguf /api/ann/m.gguf", "x m.gguf m.gguf"),
        ("ann/m.GGUF", "m.GGUF"),
        ("ann/models/my model.gguf", "my model.gguf"),
        ("C:\\Users\\bob smith> dir", "~> dir"),
        ("(base) ann@laptop:~$ ls", "(base) user@host:~$ ls"),
        ("https://ann:token@example.org/m.gguf", "https://example.org/m.gguf"),
    ],
)
def test_no_directory_or_user_name_remains(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "bits = total/np.log(2) + 1/math.log(n) + (a)/b/np.log(2)",
        "n/response.json()['n'], n/runs.csv['n']",
        "compare before.json/after.json",
        "The /health endpoint returns ok/error",
        "in /tmp we got prefill/decode numbers; see docs/gpu.md",
        "POST /slots/0?action=save, POST /models/load",
        'print("%2f %5c" % pair), https://huggingface.co/a/b/tree/refs%2Fpr%2F1',
    ],
)
def test_division_alternatives_and_endpoints_are_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("saved to /Volumes/Backup 2 TB/models", "saved to models"),
        ("saved to /home/ann/Acme and Sons/out", "saved to out"),
        ("PosixPath('/home/ann/models for acme/out')", "PosixPath('out')"),
        ("'/srv/ann/x' and 'prefill/decode'", "'x' and 'prefill/decode'"),
        ("file:///home/ann/my%20models/m.gguf", "m.gguf"),
        ("<file:///srv/ann/my%20models/m.gguf>", "<m.gguf>"),
        (
            "http://localhost:8080/props?model=%2Fhome%2Fann%2Fm.gguf&n=1",
            "http://localhost:8080/props?model=m.gguf&n=1",
        ),
        ("C%3A%5CUsers%5CAnn%20Lee%5Cmy%20model.gguf", "my%20model.gguf"),
        ("ann@Anns-MacBook-Pro llama.cpp % ls", "user@host llama.cpp % ls"),
        ("[ann@laptop models]$ ls", "[user@host models]$ ls"),
        ("ann@DESKTOP-1 MINGW64 ~", "user@host MINGW64 ~"),
    ],
)
def test_spaces_percent_encoding_and_shell_prompts(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/mnt/c/Users/bob smith", "~"),
        ("cd /c/Users/bob smith\nls", "cd ~\nls"),
        ("cannot access C:\\Users\\bob smith: denied", "cannot access ~: denied"),
        ("| /mnt/c/Users/bob smith | 5 |", "| ~ | 5 |"),
        ("C:\\Users\\bob is full", "~ is full"),
        ("C:\\Users\\Bob Smith exists.", "~ exists."),
        ("/home/ann exists, /Users/ann too.", "~ exists, ~ too."),
        ("C:\\Users\\ann\\m.gguf loaded.", "m.gguf loaded."),
        ("/home/ann/llama.cpp built using CUDA/Vulkan", "llama.cpp built using CUDA/Vulkan"),
        ("/home/ann/llama.cpp offloads via CUDA/Vulkan", "llama.cpp offloads via CUDA/Vulkan"),
        ("http://localhost:8080/props?model=/home/ann/m.gguf&n=1", "http://localhost:8080/props?model=m.gguf&n=1"),
        ("ws://localhost/x?n=1&model=C:\\Users\\Ann Lee\\m.gguf", "ws://localhost/x?n=1&model=m.gguf"),
        ("https://example.org/a?model=org/repo&u=https://example.org/home/a/b", None),
    ],
)
def test_end_of_a_path_and_url_parameters(text, expected):
    assert redact_text(text) == (expected or text)
