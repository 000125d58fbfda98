"""States that the first release saved still load, and are followed by the batches that followed them then."""

import json
from itertools import islice

import pytest

from dali_mm import Loader
from dali_mm.formats.registry import BUILT_IN_FORMATS
from tests.support.models import HAS_NEW_TRANSFORMERS
from tests.support.released import CASES, FIXTURES, STEPS_BEFORE, following_batches, write_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("released"))


def skip_without_transformers(name):
    if name.startswith("qwen") and not HAS_NEW_TRANSFORMERS:
        pytest.skip("needs transformers 5.27")


def fixture_of(name):
    text = (FIXTURES / f"{name}.json").read_text()
    # Pi3 now gets its own spelling of the dataset's name.
    return json.loads(text.replace('"scannet"', '"ScanNet"') if name == "views-pi3" else text)


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [approximately(entry) for entry in value]
    return pytest.approx(value, abs=2e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_gives_the_released_batches(data, name):
    skip_without_transformers(name)
    saved = fixture_of(name)
    with Loader(data / f"{name}.json", device="cpu") as loader:
        loader.load_state_dict(saved["state"])
        batches = following_batches(loader, data)
    assert [list(batch["entries"]) for batch in batches] == [list(b["entries"]) for b in saved["batches"]]
    assert batches == approximately(saved["batches"])


@pytest.mark.parametrize("name", CASES)
def test_a_new_run_reaches_the_released_state(data, name):
    skip_without_transformers(name)
    saved, recipe = fixture_of(name)["state"], json.loads((data / f"{name}.json").read_text())
    # These were the defaults of that release.
    recipe["tokenizer"] = "bytes"
    if not name.startswith(("tokens", "views")):
        recipe["packing"]["too_long"] = "skip"
    for source in recipe["sources"]:
        source |= {"undistort": False} if source["kind"] == "scenes" else {}
    (data / f"{name} again.json").write_text(json.dumps(recipe))
    with Loader(data / f"{name} again.json", device="cpu") as loader:
        assert len(list(islice(loader, STEPS_BEFORE))) == STEPS_BEFORE
        state = loader.state_dict()
        assert loader.load_state_dict(saved) == []
        assert loader.state_dict() | {"run": None, "kept": {}} == state | {"run": None}
    position_keys = saved.keys() - {"version", "run"}
    assert {key: state[key] for key in position_keys} == {key: saved[key] for key in position_keys}


def test_every_format_has_a_fixture():
    assert {fixture_of(name)["state"]["run"]["format"] for name in CASES} == set(BUILT_IN_FORMATS)
