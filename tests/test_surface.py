"""What programs may rely on. After a release, these lists may only grow."""

import inspect
from importlib import import_module

import typer

import dali_mm
import dali_mm.formats
from dali_mm.cli import app
from dali_mm.pipeline import RecipePipeline
from dali_mm.runtime.checkpointable import Checkpointable
from dali_mm.util.limits import Limit
from tests.support.batches import load
from tests.support.files import ROOT

TRAINERS = ("g2vlm", "lightning", "nanovlm", "pi3", "trainer", "trl", "unidisc", "vggt")
MODULES = ("", ".viz", ".testing", *(f".compat.{name}" for name in TRAINERS))
FORMAT_MEMBERS = {
    "Capacity": ["of"],
    "Format": ["options_type", "source_kinds", "uses", "__init__", "lay_out", "collate"],
    "ImageRef": ["size"],
    "LayoutContext": ["random"],
    "PictureSegment": ["length", "__init__", "ids", "renders"],
    "TextSegment": ["length", "__init__", "ids", "labels"],
}
"""Of the classes in ``dali_mm.formats``, only the members that the manual describes are public."""
PINNED = ROOT / "tests/fixtures/surface.txt"


def signature(value):
    own = inspect.signature(value)
    parameters = [one.replace(annotation=one.empty) for one in own.parameters.values()]
    return str(own.replace(parameters=parameters, return_annotation=own.empty))


def names():
    for module in (import_module(f"dali_mm{name}") for name in MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for name in dali_mm.formats.__all__:
        title, *members = described(f"dali_mm.formats.{name}", getattr(dali_mm.formats, name))
        yield title
        for member in members:
            if member.partition("(")[0].rpartition(".")[2] in FORMAT_MEMBERS.get(name, ()):
                yield member
    yield from described("build_pipeline()", RecipePipeline, is_built_by_users=False)
    yield from described("checkpointable()", Checkpointable, is_built_by_users=False)


def described(name, value, is_built_by_users=True):
    yield name + (signature(value) if inspect.isfunction(value) else "")
    for member, own in vars(value).items() if inspect.isclass(value) else ():
        is_public = not member.startswith(("_", "model_")) or (member == "__init__" and is_built_by_users)
        own = getattr(own, "__func__", own)
        yield from [f"{name}.{member}" + (signature(own) if inspect.isfunction(own) else "")] * is_public


def keys():
    """With their defaults and choices, by the section's heading in the reference."""
    for line in (ROOT / "docs/reference.md").read_text().splitlines():
        if line.startswith("## "):
            section = line[3:]
        elif line.startswith("| `"):
            key, values, default = (cell.strip() for cell in line.split("|")[1:4])
            yield f"recipe: {section}: {key} ({values}) {default}".replace("`", "").strip()


def flags():
    root = typer.main.get_command(app)
    for name, command in {
        "dali-mm": root,
        **{f"dali-mm {n}": own for n, own in root.commands.items()},
    }.items():
        yield from (f"{name} {' '.join(parameter.opts)}" for parameter in command.params)


def surface():
    _, stats = load({"tokenizer": "bytes", "format": "tokens", "sources": [{"kind": "dummy"}]}, 1)
    return [
        *names(),
        *keys(),
        *flags(),
        *(limit.variable for limit in Limit),
        *(f"stats: {key}" for key in stats),
    ]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


def test_errors_have_one_base_and_the_loader_is_dalis():
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    assert issubclass(dali_mm.Loader, DALIGenericIterator)
    errors = (dali_mm.DataError, dali_mm.RecipeError, dali_mm.StorageError)
    assert all(issubclass(error, dali_mm.Error) for error in errors)
