import fcntl
import math
import os
import signal
import subprocess
import sys
import uuid

import fsspec
import pytest
import torch
from hypothesis import settings

from dali_mm.runtime import helper, supply
from tests.support.far_store import FarStore
from tests.support.files import SHARED
from tests.support.models import FAMILIES, write_checkpoint, write_conversations

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["DALI_MM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    # Tests run side by side, and torch's idle threads spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # Which process lays a row out must not depend on how busy the machine is.
    supply.WATCHED_SECONDS = math.inf
    # A run that a shell starts in the background ignores Ctrl-C, which some tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
def helped(monkeypatch):
    """Calling it makes later loaders start their helper at once. It returns the steps that helpers give."""

    def begin():
        steps, finished = [], helper._finished
        monkeypatch.setattr(supply, "BUSY_SECONDS", 0)
        monkeypatch.setattr(helper, "_finished", lambda *all: steps.append(all[2].number) or finished(*all))
        return steps

    return begin


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real sample data is not beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """For each family of Qwen-VL, the folder of a tiny model's configuration and processor."""
    return {family: write_checkpoint(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="session")
def conversations(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("conversations"))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder in which the command ran, and what it printed."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "checkout"
    folder.mkdir(exist_ok=True)
    with (folder / "printed.txt").open("a+") as printed:  # Once for all of xdist's workers.
        fcntl.flock(printed, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            command = [sys.executable, "-m", "dali_mm.cli", "demo", "--steps", "2"]
            subprocess.run(command, cwd=folder, stdout=printed, check=True)
            (folder / "done").touch()
    return folder, (folder / "printed.txt").read_text()


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """An empty bucket of an S3 server on loopback: its file system, and its URL."""
    settings = {"endpoint_url": _s3_server, "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"client_kwargs": {"region_name": "us-east-1"}})
    store, name = fsspec.filesystem("s3"), uuid.uuid4().hex
    store.call_s3("create_bucket", Bucket=name)
    return store, f"s3://{name}"


@pytest.fixture
def far(monkeypatch):
    """The file system of ``far://`` URLs, with no reads counted and nothing in their way."""
    monkeypatch.setattr(FarStore, "reads", [])
    monkeypatch.setattr(FarStore, "before", staticmethod(lambda path: None))
    return FarStore
