import functools
import os
from pathlib import Path

import accuracy
import pytest
from hypothesis import settings

# The hub's HTTP client raises OverflowError when it connects with a timeout above 24 days.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Other people's test data, which is kept beside the repository rather than in it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    return functools.cache(lambda file_type="Q8_0": accuracy.smollm(file_type, folder))
