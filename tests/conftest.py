import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import ggtools
from tests.support import fast
from tests.support.families import save_model
from tests.support.places import MINI

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever of our modules are imported, so that a test's
# examples would depend on the tests that ran before it. It has no setting for this.
providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run a subset that needs no oracle")


def pytest_configure(config):
    if config.getoption("fast"):
        fast.enable()
        config.option.reportchars = "fE"  # Hundreds of skips would bury the failures.


def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        items[:] = fast.first_cases(items)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's tiny model, made once. Do not change it."""
    made = {}

    def get(case, dtype="float32"):
        if (case, dtype) not in made:
            made[case, dtype] = save_model(tmp_path_factory.mktemp("model"), case, dtype)
        return made[case, dtype]

    return get


@pytest.fixture
def sample(tmp_path):
    """A copy of the sample model, which needs no oracle."""
    return shutil.copytree(MINI, tmp_path / "model")


@pytest.fixture
def llama(tiny, tmp_path):
    """A copy of the tiny Llama, free to be changed."""
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    """A path in a folder of its own, so that tests can see whatever is left behind."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def model(out):
    """The sample model as a quantized GGUF file, free to be changed."""
    return ggtools.convert(MINI, out, "q4_k").files[0].path
