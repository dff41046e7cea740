import os
import tempfile
from pathlib import Path

import pytest

from unittests.mock_hub import serving_hub, stand_in_for_the_hub

stand_in_for_the_hub()  # so that no test, and no process that it starts, can reach a real hub
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PADDLE_EMBODIED_CPU_BFLOAT16", "0")  # so that every processor gives the same figures
os.environ.setdefault(
    "PADDLE_EMBODIED_CACHE", str(Path(tempfile.gettempdir()) / f"paddle_embodied_tests_{os.getuid()}")
)
# These files take minutes each. They start first, so that no worker is left alone with one at the end.
LONG_FILES = ("test_script_table", "test_faults", "test_every_family", "test_several_ranks", "test_user_scripts")
LONG_FILES += ("test_manual",)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONG_FILES)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real datasets."""
    folder = os.environ.get("PADDLE_EMBODIED_TEST_DATA")
    if not folder:
        pytest.skip("PADDLE_EMBODIED_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(params=["cpp", "plain"])
def form(request):
    """Runs a test with the C++ kernels, and again with plain Paddle."""
    from paddle_embodied import ops
    from unittests.ops.kernels import require_kernels

    if request.param == "cpp":
        require_kernels()
    with ops.plain_forms(request.param == "plain"):
        yield request.param


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished π0.5 run on dummy data: two cameras, 8 state and 7 action dimensions. Do not change it."""
    from paddle_embodied import load_config, train

    flags = {
        "dataset_format": "dummy",
        "train_iters": 4,
        "save_interval": 2,
        "validation_episodes": 1,
        "eval_samples": 4,
    }
    return train(load_config("pi05_tiny", output_dir=tmp_path_factory.mktemp("tiny") / "run", **flags)).folder


@pytest.fixture
def hub(tmp_path_factory):
    """A mock Hugging Face hub. `hub.add("owner/name", folder)` publishes a folder."""
    with serving_hub(tmp_path_factory.mktemp("hub_cache")) as mock:
        yield mock
