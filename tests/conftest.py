import os

import pytest
import torch
from hypothesis import settings

from tests.support.files import SHARED

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["DALI_MM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)


@pytest.fixture(
    params=[
        pytest.param({"render": "host", "device": "cpu"}, id="host"),
        pytest.param({"render": "dali", "device": "cpu"}, id="dali"),
        # Left out rather than skipped without a GPU, since it would be a third of all pixel tests.
        *[pytest.param({"render": "dali", "device": "cuda"}, id="gpu", marks=pytest.mark.gpu)]
        * torch.cuda.is_available(),
    ]
)
def renderer(request):
    """The Loader's arguments for each way of making pixels."""
    return request.param


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real sample data is not beside the checkout")
    return SHARED
