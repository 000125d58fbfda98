"""The manual's samples run, its links lead somewhere, and what is generated is up to date."""

import json
import os
import re
import shlex
import shutil
import sys
from itertools import islice

import jsonschema
import pytest
import yaml

from dali_mm import Loader, Recipe, RecipeError
from dali_mm.cli import main
from dali_mm.formats.registry import FORMATS
from dali_mm.inspection.opening import opened
from dali_mm.sources.kinds import KINDS
from dali_mm.util.limits import Limit
from docs.generate import generated
from tests.support.families import TILE, write_model
from tests.support.files import ROOT
from tests.support.models import tiny_model

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
TUTORIALS = [page for page in PAGES if page.startswith("tutorial")]
SCHEMA = json.loads((ROOT / "dali_mm/recipe.schema.json").read_text())


def blocks(page, language):
    return re.findall(
        rf"^```{language}(?: .*?)?\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE
    )


def pages_with(language):
    return [page for page in PAGES if blocks(page, language) and page not in TUTORIALS]


@pytest.fixture
def checkout(demo, tmp_path, monkeypatch):
    """As it is after `make demo`."""
    (tmp_path / "dali-mm-demo").symlink_to(demo[0] / "dali-mm-demo")
    shutil.copytree(ROOT / "pipelines", tmp_path / "pipelines")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_samples_run(page, checkout, checkpoints, monkeypatch):
    """The reader brings ``model``, ``train``, ``recipe`` and ``loader``. Loops stop after two steps."""
    shutil.copytree(checkpoints["qwen2_5_vl"], checkout / "Qwen/Qwen2.5-VL-3B-Instruct")
    monkeypatch.setattr(Loader, "__iter__", lambda self: islice(iter(self.__next__, None), 2))
    monkeypatch.setattr("dali_mm.compat.g2vlm.DATASET_INFO", {"vlm_sft": {}})
    recipe = {
        "format": "transformers",
        "tokenizer": checkpoints["qwen2_5_vl"],
        "packing": {"max_tokens": 512},
    }
    recipe["sources"] = [{"kind": "conversations", "path": "dali-mm-demo/conversations.json"}]
    with Loader(recipe, device="cpu") as loader:
        names = {
            "model": tiny_model(checkpoints["qwen2_5_vl"]),
            "train": len,
            "recipe": recipe,
            "loader": loader,
        }
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec"), names)
    if KINDS.get("captions"):
        (checkout / "rows.csv").write_text("dali-mm-demo/scenes/room00/color/0.jpg,A room.")
        with Loader(
            {"tokenizer": "bytes", "sources": [{"kind": "captions", "path": "rows.csv"}], "epochs": 1}
        ) as loader:
            assert len(next(loader).packed_image_grid_thw) == 1
        del KINDS["captions"]
    KINDS.pop("re10k", None)
    FORMATS.pop("pairs", None)
    names.clear()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in pages_with("sh") if page != "README.md"])
def test_commands_run(page, checkout, monkeypatch):
    run_commands("".join(blocks(page, "sh")), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_runs_from_top_to_bottom(page, checkout, monkeypatch):
    """A tiny random model of the same family stands in for the released one."""
    folder = write_model(checkout / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    tiny_model(folder).save_pretrained(folder)
    text, names = PAGES[page].read_text().replace("longest_edge: 512", f"longest_edge: {TILE}"), {}
    for language, file, block in re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.S | re.M):
        if file:
            assert (checkout / file).exists()
            (checkout / file).write_text(block)
        elif language == "sh":
            run_commands(block, monkeypatch)
        elif language == "python":
            exec(compile(block, page, "exec"), names)
    assert {"preview.html", "checkpoint.pt" if "scenes" in page else "runs"} < set(os.listdir(checkout))
    names.clear()


def run_commands(text, monkeypatch):
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    commands = [words for words in lines if words[0] == "dali-mm"]
    assert commands
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    for words in commands:
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0, words


def test_the_schema_takes_the_manuals_recipes_and_the_ready_ones():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    validator = jsonschema.Draft202012Validator(SCHEMA)
    texts = [block for page in PAGES for block in blocks(page, "yaml")]
    for text in texts + [path.read_text() for path in ROOT.glob("pipelines/*.yaml")]:
        recipe = {"tokenizer": "bytes", "sources": [{"kind": "dummy"}]} | yaml.safe_load(text)
        validator.validate(recipe)
        Recipe.load(recipe)


@pytest.mark.parametrize(
    "wrong",
    [
        {"seeds": 1},
        {"format": "token"},
        {"format": {"name": "tokens", "tile": 8}},
        {"views": {"count": [1, 2, 3]}},
        {"outputs": {"omit": "colour"}},
        {"tokenizer": "bytes", "sources": [{"kind": "dummy", "layout": "auto"}]},
        {"tokenizer": "bytes", "sources": [{"kind": "scenes", "path": ".", "layout": "scanet"}]},
        {"tokenizer": "bytes", "sources": [{"kind": "scenes"}]},
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(wrong):
    recipe = {"tokenizer": "bytes", "format": "tokens", "sources": [{"kind": "dummy"}]} | wrong
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(recipe)
    with pytest.raises(RecipeError):
        opened(Recipe.load(recipe))


def test_make_docs_has_been_run():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == []


def test_links_lead_to_pages_and_headings():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in slugs, (page.name, path, anchor)


def test_the_limits_are_stated():
    rows = re.findall(r"^\| `(DALI_MM_\w+)` \| ([\d,]+)", PAGES["reliability.md"].read_text(), re.MULTILINE)
    assert rows == [(limit.variable, f"{limit.value:,}") for limit in Limit]


def test_prose_is_wrapped():
    for name, page in PAGES.items():
        prose = re.sub(r"(?ms)^```.*?^```|^\|.*?$", "", page.read_text())
        assert [line for line in prose.splitlines() if len(line) > 110 and not line.startswith("![")] == [], (
            name
        )
