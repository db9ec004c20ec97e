"""Tell a hub name from a path, and fetch from the Hugging Face hub, whose client makes downloads atomic."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import InputError, ModelError
from workbench.models.model import PART_SUFFIX

LISTING_TIMEOUT_SECONDS = 10
_NAME = re.compile(
    r"(?P<host>(?:https?://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<choice>[\w./+-]+)|(?(host)/(?:blob|resolve)/main/(?P<file>[^?]+\.gguf)(?:\?.*)?|(?!))|/?)",
    re.ASCII,
)
# Vision projectors, importance matrices, draft heads, and the hidden files that macOS leaves.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[.-])imatrix\.gguf$|^mtp-|^\.")


def locate(source: str | os.PathLike[str]) -> tuple[Path | str, str | None]:
    """An existing path or a repo's name, and what follows its colon. Whatever looks like a path is never looked up."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(f"a model is a path or a hub name such as 'owner/repo:Q8_0', not {source!r:.60}")
    # pathlib's own methods raise on an unknown user, and on a name that is too long.
    if os.path.exists(path := Path(os.path.expanduser(source))):  # noqa: PTH110, PTH111
        return path, None
    folder, _, choice = str(path).rpartition(":")
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder), choice
    name = _NAME.fullmatch(source.strip()) if isinstance(source, str) else None
    if not name or (not name["host"] and name["repo"].lower().endswith((".gguf", ".safetensors", ".bin", ".json"))):
        raise ModelError(f"{source}: no such file or folder")
    if not name["host"] and path.parts[0] != "random" and Path(path.parts[0]).is_dir():
        raise ModelError(f"{source}: no such file or folder (for the hub repo of that name, write hf.co/{source})")
    return name["repo"], name["choice"] or name["file"]


def list_files(repo: str) -> tuple[str | None, list[str]]:
    """The repo's latest commit, and its files."""
    # In a notebook without widgets, the client's progress bars complain, and then work as text.
    warnings.filterwarnings("ignore", "IProgress not found")
    from huggingface_hub import model_info

    with _explained(repo):
        info = model_info(repo, timeout=LISTING_TIMEOUT_SECONDS)
    return info.sha, [file.rfilename for file in info.siblings or []]


def download(repo: str, commit: str | None, files: list[str]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    with _explained(repo):
        return [Path(hf_hub_download(repo, name, revision=commit)) for name in files]


def gguf_models(files: list[str]) -> dict[str, list[str]]:
    """Each model's file name, as if it were not split, and the files that make it up."""
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.endswith(".gguf") and not _NOT_A_MODEL.search(Path(name).name.lower()):
            models.setdefault(PART_SUFFIX.sub(".gguf", name), []).append(name)
    return models


def matching(models: list[str], choice: str) -> list[str]:
    """Q4_K names neither Q4_K_M nor IQ4_K, and F16 does not name BF16."""
    if (whole_name := PART_SUFFIX.sub(".gguf", choice)) in models:
        return [whole_name]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(choice)}[.-]", re.IGNORECASE)
    return [name for name in models if word.search(Path(name).name)]


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP library, and so its errors, change with its version
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise ModelError(
                f"{repo}: no such local path, and the hub has no such repo or file open to you; "
                "check the spelling, or run `hf auth login` if it is gated or private"
            ) from None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(f"{repo}: no such local path, and fetching it from the hub failed: {cause}") from None
