import functools

import pytest
import tiny

import workbench as wb


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    @functools.cache
    def load(name="llama", kind="F32"):
        return wb.load(tiny.variant(tmp_path_factory.mktemp("tiny") / "m.gguf", name, kind))

    return load
