"""An open GGUF file, or the parts of a split one."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gguf import LlamaFileType

from workbench.errors import ModelError
from workbench.formats.file import Fingerprint
from workbench.formats.header import Gguf, Metadata, Tensor, printable, read_gguf
from workbench.models.summary import as_html, as_text, summarise
from workbench.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    import pandas as pd

PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


class Model:
    """Any valid GGUF file, even one that cannot be run. Its tensors stay on disk until they are used.

    Any part of a split model opens the whole; `path` is then the first part, as llama.cpp expects. It is absolute.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_absolute():
            path = path.parent.resolve() / path.name  # a symlink keeps its name, by which split parts are found
        opened = read_gguf(path)
        self.paths = _parts(path, opened.metadata)
        self.path = self.paths[0]
        parts = [opened if part_path == path else read_gguf(part_path) for part_path in self.paths]
        self.metadata = parts[0].metadata
        self.weights = _join_tensors(parts) if len(parts) > 1 else opened.tensors
        self._files = [part.file for part in parts]
        self.architecture = str(self.metadata.get("general.architecture", "unknown"))

    @cached_property
    def name(self) -> str:
        return printable(str(self.metadata.get("general.name") or self.path.stem))

    @cached_property
    def file_type(self) -> str:
        """Such as "Q4_K_M": what the file says, or else the tensor type that takes the most bytes."""
        for known in LlamaFileType:
            if known == self.metadata.get("general.file_type") and known != LlamaFileType.GUESSED:
                return known.name.partition("_")[2]
        return next(iter(self.bytes_by_type), "none")

    @property
    def bytes_by_type(self) -> dict[str, int]:
        """Largest first."""
        sizes: Counter[str] = Counter()
        for tensor in self.weights.values():
            sizes[tensor.type.name] += tensor.n_bytes
        return dict(sizes.most_common())

    @property
    def n_params(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.weights.values())

    @property
    def n_bytes(self) -> int:
        return sum(tensor.n_bytes for tensor in self.weights.values())

    @property
    def tensors(self) -> "pd.DataFrame":
        """One row a tensor. A matrix's shape is (rows, columns), the reverse of what llama.cpp prints."""
        import pandas as pd

        rows = [(t.name, t.type.name, t.shape, math.prod(t.shape), t.n_bytes) for t in self.weights.values()]
        table = pd.DataFrame(rows, columns=["name", "type", "shape", "n_params", "n_bytes"])
        table.insert(1, "layer", table["name"].str.extract(r"^blk\.([0-9]{1,9})\.")[0].astype("Int64"))
        return table

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata, self.path)

    def summary(self) -> dict[str, str]:
        return summarise(self)

    def __str__(self) -> str:
        return as_text(self.summary())

    def __repr__(self) -> str:
        return f"<Model {self.name}, {self.file_type}>"

    def _repr_html_(self) -> str:
        return as_html(self.summary())

    def check_paths(self) -> None:
        """Raise ModelError unless `paths` still name the files that were loaded. Call it before reopening them."""
        for file in self._files:
            try:
                current = Fingerprint.from_stat(file.path.stat())
            except OSError as error:
                raise ModelError(f"{file.path}: {error.strerror}; the file was there when it was loaded") from None
            _check_same_file(file.path, current, file.fingerprint)

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[Path, list[Fingerprint]]]:
        """Another process opens the files for itself, and checks that they are the same ones."""
        return _reopen_model, (self.path, [file.fingerprint for file in self._files])


def _reopen_model(path: Path, fingerprints: list[Fingerprint]) -> Model:
    model = Model(path)
    # If the number of parts changed, so did the first part.
    for file, expected in zip(model._files, fingerprints, strict=False):
        _check_same_file(file.path, file.fingerprint, expected)
    return model


def _check_same_file(path: Path, current: Fingerprint, expected: Fingerprint) -> None:
    if not current.has_same_contents(expected):
        raise ModelError(f"{path}: the file was replaced or modified after the model was loaded; load the model again")


def _parts(path: Path, metadata: Metadata) -> list[Path]:
    count = metadata.get("split.count", 1)
    if count in (0, 1):
        return [path]
    suffix = PART_SUFFIX.search(path.name)
    if not suffix or int(suffix[2]) != count or not 1 <= int(suffix[1]) <= count:
        raise ModelError(
            f"{path}: this is one of {count!r:.20} parts; the others are found by name, so give each part back "
            "its ending, such as -00001-of-00003.gguf"
        )
    stem = path.name[: suffix.start()]
    paths = [path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, int(count) + 1)]
    if missing := [part for part in paths if not part.exists()]:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{missing[0]}: this part of the split model is missing{others}; download all {count}")
    return paths


def _join_tensors(parts: list[Gguf]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        if part.metadata.get("split.no") != index or part.tensors.keys() & weights.keys():
            raise ModelError(f"{part.file.path}: this is not part {index + 1} of the model; download it again")
        weights |= part.tensors
    expected_count = parts[0].metadata.get("split.tensors.count", len(weights))
    if len(weights) != expected_count:
        raise ModelError(
            f"{parts[0].file.path}: the parts hold {len(weights)} tensors, not {expected_count!r:.20}; "
            "they are from different splits"
        )
    return weights
