"""Open a model by path, folder or hub name. What is in the cache opens with no network call."""

import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from workbench.errors import ModelError
from workbench.models import hub
from workbench.models.checkpoint import SETTINGS_FILES
from workbench.models.convert import DEFAULT_TYPE, checked_type, download_checkpoint, write_converted
from workbench.models.model import Model
from workbench.models.random_weights import random_model
from workbench.storage import cache_folder, get_writable_path, write_whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
DEFAULT_GGUF_TYPE = "Q4_K_M"  # as in llama.cpp


def load(source: str | os.PathLike[str] | Model = DEFAULT_MODEL) -> Model:
    """Open "model.gguf", "folder:F16", "owner/repo:Q8_0", or random weights in a real shape: "random/1B:Q4_K_M"."""
    if isinstance(source, Model):
        return source
    place, choice = hub.locate(source)
    if isinstance(place, Path):
        return Model(_from_folder(place, choice) if place.is_dir() else place)
    if place.startswith("random/"):
        return random_model(place.removeprefix("random/"), choice or DEFAULT_GGUF_TYPE)
    return _from_hub(place, choice)


def _choose(place: Path | str, files: list[str], choice: str | None) -> list[str]:
    """The files of the GGUF model that is meant; none if it is to be converted from safetensors."""
    models = hub.gguf_models(files)
    found = hub.matching(list(models), choice or DEFAULT_GGUF_TYPE) or ([] if choice else list(models))
    if len(found) == 1:
        return models[found[0]]
    if not found and any(name.endswith(".safetensors") for name in files):
        return []
    if not models:
        raise ModelError(f"{place}: there is neither a GGUF model nor a safetensors file here")
    problem = "several files fit" if found else f"no file is of type {choice}"
    raise ModelError(f"{place}: {problem}; after the colon put a type or one of: {', '.join(found or models)}")


def _from_folder(folder: Path, choice: str | None) -> Path:
    if files := _choose(folder, [path.name for path in folder.iterdir()], choice):
        return folder / files[0]
    folder, file_type = folder.resolve(), checked_type(choice)
    inputs = sorted(path for path in folder.iterdir() if path.name in SETTINGS_FILES or path.suffix == ".safetensors")
    state = _digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs])
    target = cache_folder() / "models" / "folders" / _digest(str(folder)) / f"{state}-{file_type}.gguf"
    target = get_writable_path(target)
    if not target.exists():
        write_whole(target, partial(write_converted, folder, folder.name, file_type))
        for outdated in set(target.parent.glob("*.gguf")) - set(target.parent.glob(f"{state}-*")):
            with suppress(OSError):  # Windows keeps a file that is still open
                outdated.unlink()
    return target


def _from_hub(repo: str, choice: str | None) -> Model:
    home, name = cache_folder() / "models" / repo.replace("/", "--"), repo.partition("/")[2]
    # A download stays in the hub's own cache, which other programs share. Ours only notes where it is.
    note = home / f"{_digest(choice)}.paths"
    paths = []
    with suppress(OSError):
        paths = [Path(os.fsdecode(line)) for line in note.read_bytes().splitlines()]
    if paths and all(map(os.path.isfile, paths)):
        return Model(paths[0])
    converted = home / f"{name}-{Path(choice or DEFAULT_TYPE).name.upper()}.gguf"
    if os.path.isfile(converted):  # noqa: PTH113 (before Python 3.14, Path.is_file raises PermissionError)
        return Model(converted)

    commit, files = hub.list_files(repo)
    if chosen := _choose(repo, files, choice):
        paths = hub.download(repo, commit, chosen)
        model = Model(paths[0])
        with suppress(OSError):  # without the note, the next load asks the hub again
            write_whole(note, lambda draft: draft.write_bytes(b"\n".join(map(os.fsencode, paths))), replace=True)
        return model
    file_type = checked_type(choice)
    folder = download_checkpoint(repo, commit, files)
    return Model(write_whole(get_writable_path(converted), partial(write_converted, folder, name, file_type)))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
