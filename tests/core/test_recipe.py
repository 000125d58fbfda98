import copy
import json

import pytest
import yaml

from dali_mm import Error, Loader, Recipe, RecipeError
from dali_mm.sources.open import resolve
from tests.support.batches import load
from tests.support.files import write_scene


@pytest.fixture
def scene(tmp_path):
    return {"kind": "scenes", "path": str(write_scene(tmp_path / "scene"))}


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({"sead": 1}, {}, "unknown key 'sead'; did you mean 'seed'"),
        ({"color": None}, {}, "did you mean 'colour'"),
        ({"packing": {"max_token": 5}}, {}, "packing: unknown key 'max_token'; did you mean 'max_tokens'"),
        ({"packing": {"max_tokens": 0}}, {}, r"packing\.max_tokens: .* not 0"),
        ({"packing": {"rows": 2}}, {}, r"packing\.rows"),
        ({"packing": {"max_tokens": 100}}, {}, r"views\.count: .*packing\.max_tokens"),
        ({"views": {"count": [5, 2]}}, {}, r"views\.count: a range is"),
        ({"views": {"aspect": float("nan")}}, {}, r"views\.aspect"),
        ({"views": {"size": 500}}, {}, r"views\.size: must be a multiple of 14"),
        ({"views": {"framing": "dust3r"}}, {}, r"views\.framing: .*'pi3'"),
        ({"views": {"turn_portraits": True}}, {}, "turn_portraits needs framing 'vggt'"),
        ({"images": {"min_pixels": 10**7}}, {}, "min_pixels"),
        ({"format": "g2vml"}, {}, "format: .*did you mean 'g2vlm'"),
        ({"tokenizer": "./nowhere"}, {}, "tokenizer: no such folder"),
        ({"sources": []}, {}, "sources"),
        ({"epochs": 1}, {"weight": 2}, r"sources\[0\]\.weight is for endless runs"),
        ({"epochs": 1}, {"mandatory": True}, r"sources\[0\]\.mandatory is for endless runs"),
        ({}, {"repeat": 2}, r"sources\[0\]\.repeat needs `epochs`"),
        ({}, {"weight": -1}, r"sources\[0\]\.weight"),
        ({}, {"weight": 0}, "some source needs a weight above 0"),
        ({}, {"kind": "scene"}, r"sources\[0\]\.kind: .*did you mean 'scenes'"),
        ({}, {"wieght": 1}, r"sources\[0\]: unknown key 'wieght'; did you mean 'weight'"),
        ({}, {"layout": "scanet"}, "did you mean 'scannet'"),
        ({}, {"layout": "7scenes"}, r"sources\[0\]\.path: no scene of layout 7scenes"),
        ({}, {"path": "no/such/place"}, r"sources\[0\]\.path: .*no/such/place"),
        ({}, {"media_root": "no/such/root"}, r"sources\[0\]\.media_root: .*no/such/root"),
        ({}, {"invalid_frames": "list.json"}, r"sources\[0\]\.invalid_frames: .*list\.json"),
    ],
)
def test_a_wrong_recipe_fails_at_once_and_names_the_key(scene, settings, keys, message):
    with pytest.raises(RecipeError, match=message):
        Loader({"sources": [scene | keys]} | settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("a: [", "not valid YAML"),
        ("", "is empty"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(Error, match=f"recipe.yaml: .*{message}"):
        Loader(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps, lambda r: json.dumps(r, indent="\t")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_recipes_folder(tmp_path, scene, dump, encoding):
    recipe = {
        "tokenizer": "bytes",
        "epochs": 1,
        "views": {"size": 28, "count": 2},
        "sources": [{"kind": "scenes", "path": "scene"}],
    }
    path = tmp_path / ("recipe.json" if "\t" in dump(recipe) else "recipe.yaml")
    path.write_text(dump(recipe), encoding, newline="\r\n")
    (batch,), _ = load(path)
    assert batch.samples[0].source == "scene"


def test_a_dict_starts_at_the_working_directory_and_is_left_alone(tmp_path, scene, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = {
        "tokenizer": "bytes",
        "epochs": 1,
        "views": {"size": 28, "count": 2},
        "sources": [{"kind": "scenes", "path": "scene"}] * 2,
    }
    before, checked = copy.deepcopy(recipe), Recipe.load(recipe)
    monkeypatch.chdir("/")
    (batch,), _ = load(checked)
    assert [sample.source for sample in batch.samples] == ["scene", "scene-1"]
    assert recipe == before


def test_two_sources_cannot_share_a_name(scene):
    with pytest.raises(RecipeError, match=r"sources\[1\]\.name"):
        Recipe.load({"sources": [scene | {"name": "same"}] * 2})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"weight": -1},
            r"^recipe: sources\[0\]\.weight: .* 0, not -1, or .*'size', not -1, or .*dictionary, not -1$",
        ),
        ({"limit": 0}, r"^recipe: sources\[0\]\.limit: [^;]*$"),
        ({"intrinsics": [585, 585, 320]}, r"intrinsics: has too few values: \[585, 585, 320\]"),
        ({"kind": "conversations", "path": ["a.jsonl", "b.jsonl"]}, "no such file or folder: .*a.jsonl"),
        ({"kind": "conversations", "path": [".", "."]}, "more than once"),
    ],
)
def test_a_slip_in_a_source_is_named_once_and_in_the_recipes_words(source, message):
    with pytest.raises(RecipeError, match=message):
        Loader({"sources": [{"kind": "scenes", "path": "."} | source]}, device="cpu")


@pytest.mark.parametrize(("colour", "warnings"), [({"grey": 1.0}, 1), (None, 0)])
def test_jitter_that_a_format_has_no_views_for_is_warned_of(caplog, colour, warnings):
    Loader({"format": "tokens", "colour": colour, "sources": [{"kind": "dummy"}]}, device="cpu").close()
    assert caplog.messages == ["colour: format 'tokens' has no use for it, so it is ignored."] * warnings


def test_a_size_names_its_width_and_height(scene):
    def parsed(images, views, intrinsics):
        source = scene | {"intrinsics_size": intrinsics}
        recipe = resolve(
            Recipe.load({"images": {"size": images}, "views": {"sizes": [views]}, "sources": [source]})
        )
        return recipe.images, recipe.views, recipe.source_options

    named = {"height": 28, "width": 56}
    assert parsed(named, named, named) == parsed([28, 56], [56, 28], [56, 28])
    with pytest.raises(RecipeError, match=r"images\.size: must have the keys width and height"):
        parsed({"w": 56, "h": 28}, named, named)


def test_what_a_format_ignores_is_among_the_notices():
    recipe = {
        "format": "tokens",
        "tokenizer": "bytes",
        "colour": {"hue": 0.2},
        "sources": [{"kind": "dummy"}],
    }
    (notice,) = load(recipe, 1)[1]["notices"]
    assert (notice["source"], notice["topic"]) == (None, "unused colour")
