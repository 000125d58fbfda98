"""Each source's own sampler, framing, colour, least frame count and scene weights, and lists of sizes."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from dali_mm import DataError, Loader, RecipeError, register_source
from dali_mm.core.position import Position
from dali_mm.core.sample import Sample, Turn
from dali_mm.core.scene import Scene
from dali_mm.sources.kinds import KINDS
from tests.support.batches import assert_identical, assert_resumes, load, once
from tests.support.files import frame_paths, write_scene
from tests.support.plans import FRAME, Rows, planner

LENGTHS = {"long": 12, "middle": 6, "short": 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for name, frames in LENGTHS.items():
        write_scene(folder / name, frames=frames)
    return folder


def mix(path, *sources, **settings):
    entries = [
        {"name": name, "dataset": name, "kind": "scenes", "path": path, **keys}
        for name, keys in zip("abc", sources, strict=False)
    ]
    views = {"size": 28, "aspect": 1.0, "count": 3}
    return {"format": "views", "views": views, "packing": {"max_images": 18}, "sources": entries} | settings


def by_source(batches, key):
    values = {}
    for batch in batches:
        for sample, value in zip(batch.samples, batch[key], strict=True):
            values.setdefault(sample.source, []).append(value)
    return {name: torch.stack(tensors) for name, tensors in values.items()}


def is_grey(images):
    return (images.amax(2) - images.amin(2)).flatten(1).amax(1) < 0.01


def test_each_source_has_its_own_sampler_framing_and_colour(scenes, renderer):
    own = {"views": {"sampler": "sequence", "stride": 4, "framing": "centre"}, "colour": {"grey": 1}}
    recipe = mix(scenes / "long", own, {}, colour=None)
    batches, _ = load(recipe, 3, **renderer)
    ids, images, intrinsics = (by_source(batches, key) for key in ("ids", "images", "intrinsics"))
    assert [(ids[name].diff() == 4).all() for name in "ab"] == [True, False]
    assert [len(intrinsics[name][..., 0, 0].unique()) == 1 for name in "ab"] == [True, False]
    assert (is_grey(images["a"]).all(), is_grey(images["b"]).any()) == (True, False)
    unchanged = by_source(load(mix(scenes / "long", {}, {}, colour=None), 3, **renderer)[0], "images")
    torch.testing.assert_close(images["b"], unchanged["b"])
    assert_resumes(recipe, 3, **renderer)


def test_keys_that_a_source_leaves_out_come_from_the_recipe(scenes):
    views = {"size": 28, "aspect": 1.0, "count": 3, "sampler": "sequence", "stride": 2}
    sources = (
        {"views": {"stride": 5}, "colour": {"hue": 0.2}},
        {"colour": None},
        {"views": {"sampler": "mixed"}},
    )
    batches, _ = load(mix(scenes / "long", *sources, views=views, colour={"grey": 1}), 3)
    ids, images = by_source(batches, "ids"), by_source(batches, "images")
    assert [set(ids[name].diff().ravel().tolist()) for name in "ab"] == [{5}, {2}]
    assert (ids["c"].diff() < 0).any()
    assert [is_grey(images[name]).all() for name in "abc"] == [True, False, True]


def test_the_renderers_agree_when_sources_augment_differently(tmp_path):
    scene = write_scene(tmp_path, size=(48, 80))
    sources = (
        {
            "colour": {"blur": 1, "blur_sigma": 2, "gamma": 3},
            "views": {"framing": "vggt", "turn_portraits": True},
        },
        {"colour": {"jpeg": 1, "probability": 0}},
        {},
    )
    recipe = mix(scene, *sources, colour=None, views={"size": 56, "aspect": 0.75, "count": 3})
    (host,), (dali,) = (load(recipe, 1, render=render)[0] for render in ("host", "dali"))
    assert 255 * (host.images - dali.images).abs().mean(dim=(2, 3, 4)).max() < 1
    assert torch.equal(host.depths, dali.depths)


def test_evaluation_turns_a_sources_augmentation_off_and_keeps_its_sampler(scenes):
    sampler = {"sampler": "sequence", "stride": 2}
    augmented = {
        "views": sampler | {"framing": "vggt", "turn_portraits": True},
        "colour": {"grey": 1},
        "scene_weights": "frames",
    }
    batches, _ = load(mix(scenes, augmented), mode="eval")
    assert_identical(batches, load(mix(scenes, {"views": sampler}, colour=None), mode="eval")[0])
    assert batches[0].seq_name == ["a/long", "a/middle", "a/short"]
    assert (batches[0].ids[:2].diff() == 2).all()


@pytest.mark.parametrize(
    "change",
    [{"views": {"sampler": "mixed"}}, {"colour": None}, {"min_frames": 2}, {"scene_weights": "frames"}],
)
def test_a_state_is_refused_if_a_sources_sampling_has_changed(scenes, change):
    views = {"size": 28, "sampler": "global"}
    with Loader(mix(scenes, {}, views=views), device="cpu") as loader:
        state = loader.state_dict()
    with (
        Loader(mix(scenes, change, views=views), device="cpu") as loader,
        pytest.raises(RecipeError, match=min(change)),
    ):
        loader.load_state_dict(state)


def test_a_spare_frame_takes_its_place_in_time(tmp_path):
    scene = write_scene(tmp_path, frames=9)
    frame_paths(scene, "scannet", 4)[1].write_bytes(b"damaged")
    batches, stats = load(mix(scene, {"views": {"sampler": "sequence", "stride": 2}}), 4)
    ids = by_source(batches, "ids")["a"]
    assert stats["skipped"]["bad_file"]
    assert ((ids.diff() > 0).all(), (ids == 4).any()) == (True, False)


def test_short_scenes_are_skipped_and_counted(scenes):
    (batch,), stats = load(mix(scenes, {"min_frames": 6}, epochs=1))
    assert (sorted(batch.seq_name), stats["skipped"]) == (["a/long", "a/middle"], {"too_small": 1})
    with pytest.raises(DataError, match="min_frames is 13"):
        load(mix(scenes, {"min_frames": 13, "scene_weights": "frames"}), 1)


def test_scenes_are_drawn_by_their_frames_and_never_share_an_id(scenes):
    recipe = mix(scenes, {"scene_weights": "frames"}, packing={"max_images": 90})
    batches, _ = load(recipe, 8)
    counts = Counter(name[2:] for batch in batches for name in batch.seq_name)
    assert {name: count / 240 for name, count in counts.items()} == pytest.approx(
        {name: frames / 20 for name, frames in LENGTHS.items()}, abs=0.04
    )
    assert len({sample for batch in batches for sample in batch.samples}) == 240
    assert_resumes(recipe | {"packing": {"max_images": 6}}, 4)


def test_ranks_share_each_weighted_pass_and_counts_are_cached():
    class Counted(Rows):
        holds_scenes, reads = Sample(()), 0

        def sample(self, row):
            self.reads += 1
            return Sample((Turn(None, (Scene((FRAME,) * (1 + row % 5)),)),))

    def first_pass(rank):
        source = Counted(None, 1000)
        keys = {"kind": "scenes", "scene_weights": "frames"}
        steps = planner({"a": (source, keys)}, rank, 2, format="views", images={}, views={"count": 1})
        items = [item for step in islice(steps.steps(Position.start(1)), 11) for item in step.items]
        return [item.id for item in items if item.id.epoch == 0], source.reads

    (first, first_reads), (second, second_reads) = first_pass(0), first_pass(1)
    assert len({*first, *second}) == 1000
    counts = np.bincount([id_.row for id_ in first + second], minlength=1000)
    assert np.abs(counts - (1 + np.arange(1000) % 5) / 3).max() < 1
    assert first_reads - second_reads == 1000


def test_sizes_are_drawn_from_the_list_and_evaluation_takes_the_first(scenes, renderer):
    views = {"sizes": [[42, 28], [14, 56], [28, 28]], "count": 2}
    recipe = mix(scenes, {}, views=views, packing={"max_images": 2})
    assert {batch.images.shape[3:] for batch in load(recipe, 12, **renderer)[0]} == {
        (28, 42),
        (56, 14),
        (28, 28),
    }
    assert {batch.images.shape[3:] for batch in load(recipe, mode="eval", **renderer)[0]} == {(28, 42)}


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({"views": {"count": 3}}, {}, r"sources\[0\].*set 'count' in the recipe's own"),
        ({"views": {"stride": 3}}, {}, r"sources\[0\].views: stride needs sampler 'sequence'"),
        ({"views": {"turn_portraits": True}}, {}, "needs framing 'vggt'"),
        ({"colour": {"hew": 0}}, {}, "did you mean 'hue'"),
        ({"scene_weights": "frames"}, {"epochs": 1}, "scene_weights is for endless runs"),
        ({}, {"views": {"min_covisibility": 0.1}}, "needs sampler 'covisibility'"),
        ({}, {"views": {"sizes": [[28, 30]]}}, r"multiple of 14, not \[28, 30\]"),
        ({}, {"views": {"sizes": [[28, 28]], "aspect": 1}}, "give only one"),
        ({}, {"views": {"sizes": [[28, 28]], "size": 28}}, "give only one"),
        (
            {},
            {"views": {"sizes": [[28, 28], [518, 518]]}, "format": "g2vlm", "packing": {"max_tokens": 999}},
            "at 518x518",
        ),
    ],
)
def test_keys_without_an_effect_are_refused(scenes, source, settings, message):
    with pytest.raises(RecipeError, match=message):
        load(mix(scenes, source, **settings), 1)


def test_a_registered_kind_takes_the_keys_unless_its_opener_does(scenes, monkeypatch):
    paths = [frame_paths(scenes / "long", "scannet", number) for number in range(12)]
    row = {"name": "hall", "colours": [path[0] for path in paths], "depths": [path[1] for path in paths]}
    row |= {
        "poses": [np.eye(4)] * 12,
        "intrinsics": np.loadtxt(scenes / "long/intrinsic/intrinsic_depth.txt"),
    }
    received = []
    monkeypatch.setitem(KINDS, "listed", replace(KINDS["scenes"]))
    register_source("listed", form="scenes")(lambda path, min_frames: received.append(min_frames) or [row])
    source = {"views": {"sampler": "sequence", "stride": 7}, "min_frames": 99}
    (batch,), _ = load(once("listed", scenes, source, format="views"))
    assert (received, batch.ids.diff().tolist()) == ([99], [[7]])
