import json
import shutil

import pytest
import torch

from dali_mm import Loader
from tests.support.batches import load
from tests.support.files import ROOT, write_recipe


def size(value):
    if torch.is_tensor(value):
        return value.nbytes
    return sum(
        map(size, value.values() if hasattr(value, "values") else value if isinstance(value, list) else ())
    )


def test_it_foretells_the_loaders_batches_without_pixels(tmp_path, command):
    recipe = write_recipe(tmp_path)
    batches, _ = load(recipe, 12)
    for path in [*tmp_path.rglob("*.jpg"), *tmp_path.rglob("*.png")]:
        path.write_bytes(path.read_bytes()[:700])
    status, out, _ = command("stats", recipe, "--steps", 12, "--json")
    report = json.loads(out)
    assert (status, report["batches"], report["skipped"]) == (0, 12, {})
    assert report["fill"] == pytest.approx(sum(batch.sequence_length for batch in batches) / (12 * 700))
    assert report["batch_bytes"]["max"] == max(map(size, batches))
    pairs = [
        (one.source, n) for batch in batches for one, n in zip(batch.samples, batch.sample_lens, strict=False)
    ]
    for name, own in report["sources"].items():
        lengths = [length for source, length in pairs if source == name]
        assert own["share"] == pytest.approx(len(lengths) / len(pairs))
        assert own["token_share"] == pytest.approx(sum(lengths) / sum(length for _, length in pairs))
        assert sum(count for _, _, count in own["lengths"]["bins"]) == len(lengths)
        for low, high, count in own["lengths"]["bins"]:
            assert count == sum(low <= length <= high for length in lengths)
    assert "[red]chat[/blue]: tokens in a sample" in command("stats", recipe, "--steps", 2)[1]


def test_steps_in_an_epoch(tmp_path, command):
    recipe = write_recipe(tmp_path, epochs=8)
    with Loader(recipe) as loader:
        steps = len(loader) / 8
    whole, part = (
        json.loads(command("stats", recipe, "--json", *how)[1]) for how in (["--all"], ["--steps", 30])
    )
    assert (whole["is_whole_run"], whole["steps_per_epoch"], part["is_whole_run"]) == (True, steps, False)
    assert part["steps_per_epoch"] == pytest.approx(steps, rel=0.1)
    shared = json.loads(command("stats", recipe, "--json", "--world-size", 2)[1])
    assert shared["steps_per_epoch"] == pytest.approx(steps / 2, rel=0.15)
    assert command("stats", write_recipe(tmp_path), "--all")[0] == 2


@pytest.mark.parametrize("name", ["qwen3_vl", "nanovlm", "markup", "unidisc", "vggt", "pi3"])
def test_memory_of_every_format(demo, command, name):
    recipe = shutil.copytree(ROOT / "pipelines", demo[0] / "pipelines", dirs_exist_ok=True) / f"{name}.yaml"
    report = json.loads(command("stats", recipe, "--steps", 1, "--json")[1])
    assert report["batch_bytes"]["max"] == size(load(recipe, 1)[0][0])
