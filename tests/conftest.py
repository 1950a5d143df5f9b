import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # As the commands do, whichever test comes first.
# Many tests compile the same small programs, each in a process of its own.
if "TF_XLA_FLAGS" not in os.environ:
    _programs = tempfile.TemporaryDirectory(prefix="xla-")
    os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={_programs.name}"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `reference/` and `data/`, which are not distributed with the project."""
    folder = os.environ.get("BERT_RECIPE_TEST_DATA")
    if not folder:
        pytest.skip("needs the reference data: set BERT_RECIPE_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERT_RECIPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
