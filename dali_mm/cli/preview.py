"""The ``dali-mm preview`` command, which visualises one batch."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dali_mm.cli.common import AsJson, RecipePath, print_json
from dali_mm.errors import DataError, RecipeError
from dali_mm.util.progress import progress_bar

if TYPE_CHECKING:
    from dali_mm.recipe.recipe import Recipe


def preview(
    recipe: RecipePath,
    out: Annotated[Path, typer.Option("--out", "-o", help="The HTML file to write.")] = Path("preview.html"),
    step: Annotated[int, typer.Option(min=0, help="The index of the batch to draw, counted from 0.")] = 0,
    source: Annotated[
        str | None, typer.Option(help="Draw a batch of only this source of the recipe, given by its name.")
    ] = None,
    each_source: Annotated[
        bool,
        typer.Option("--each-source", help="Write a page for each source, with its name added to --out."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Draw one batch as a self-contained HTML page, and save each of its scenes as a PLY point cloud."""
    from dali_mm.recipe.recipe import Recipe
    from dali_mm.util.seeds import file_stem

    if out.suffix.lower() == ".ply" or out.is_dir():
        raise typer.BadParameter(
            "it must name the HTML file, not a folder or a .ply file; point clouds are saved beside it",
            param_hint="--out",
        )
    if out.suffix.lower() not in (".html", ".htm"):
        typer.echo(f"{out}: the preview is an HTML page, whatever the file is called", err=True)
    if source is not None and each_source:
        raise typer.BadParameter("give either it or --each-source", param_hint="--source")
    loaded = Recipe.load(recipe)
    loaded = loaded.model_copy(update={"outputs": loaded.outputs.model_copy(update={"omit": ()})})
    entries = zip(loaded.source_names, loaded.sources, strict=True)
    mixed = [name for name, entry in entries if entry.weight or entry.mandatory]
    title = f"{recipe.name}, step {step}"
    if each_source:
        pages = {name: out.with_stem(f"{out.stem}-{file_stem(name)}") for name in mixed}
        reports = {
            name: _draw(_with_only(loaded, name), step, page, f"{title} of {name}")
            for name, page in pages.items()
        }
    elif source is not None:
        reports = {source: _draw(_with_only(loaded, source), step, out, f"{title} of {source}")}
    else:
        reports = {"": _draw(loaded, step, out, title)}
    if as_json:
        print_json({"sources": reports} if each_source else reports[source or ""])
        return
    for report in reports.values():
        typer.echo(f"Wrote {', '.join(map(str, [report['page'], *report['point_clouds']]))}")
    if source is None and not each_source:
        shown = {sample["source"] for sample in reports[""]["samples"]}
        if absent := [name for name in mixed if name not in shown]:
            typer.echo(f"The batch has no sample of {', '.join(absent)}; see --source NAME or --each-source")


def _with_only(recipe: "Recipe", name: str) -> "Recipe":
    """Returns an endless recipe that draws from one source. The others stay, since their holdouts count."""
    from dali_mm.recipe.options import unknown

    if name not in recipe.source_names:
        raise RecipeError(f"--source: {unknown('source', name, recipe.source_names)}")
    sources = tuple(
        entry.model_copy(update={"weight": float(own == name), "mandatory": False, "repeat": 1})
        for own, entry in zip(recipe.source_names, recipe.sources, strict=True)
    )
    return recipe.model_copy(update={"sources": sources, "epochs": None})


def _draw(recipe: "Recipe", step: int, out: Path, title: str) -> dict[str, Any]:
    """Writes the page and the point clouds of one batch, and returns their paths and the batch's samples."""
    from dali_mm import viz
    from dali_mm.loader import Loader

    with progress_bar() as progress:
        task = progress.add_task("Loading and drawing", total=step + 2)
        with Loader(recipe, rank=0, world_size=1, prefetch=1) as loader:
            batch = next(islice(progress.track(loader, step + 2, task_id=task), step, None), None)
        if batch is None:
            count = loader.stats()["batches"]
            error_type = RecipeError if count else DataError
            raise error_type(f"there is no step {step}: the run has {count} batches")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(viz.page(batch, title), "utf-8", "backslashreplace")
        clouds = viz.save_ply(batch, out.with_suffix(".ply"))
        progress.update(task, completed=step + 2)
    return {"page": out, "point_clouds": clouds, "samples": [sample._asdict() for sample in batch.samples]}
