"""The ``dali-mm preview`` command, which visualises one batch."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, RecipePath, print_json
from dali_mm.errors import DataError, RecipeError
from dali_mm.util.progress import progress_bar


def preview(
    recipe: RecipePath,
    out: Annotated[Path, typer.Option("--out", "-o", help="The HTML file to write.")] = Path("preview.html"),
    step: Annotated[int, typer.Option(min=0, help="The index of the batch to draw, counted from 0.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Draw one batch as a self-contained HTML page, and save each of its scenes as a PLY point cloud."""
    from dali_mm.recipe.recipe import Recipe

    if out.suffix.lower() == ".ply" or out.is_dir():
        raise typer.BadParameter(
            "it must name the HTML file, not a folder or a .ply file; point clouds are saved beside it",
            param_hint="--out",
        )
    if out.suffix.lower() not in (".html", ".htm"):
        typer.echo(f"{out}: the preview is an HTML page, whatever the file is called", err=True)
    loaded_recipe = Recipe.load(recipe)
    with_all_outputs = loaded_recipe.model_copy(
        update={"outputs": loaded_recipe.outputs.model_copy(update={"omit": ()})}
    )
    from dali_mm import viz
    from dali_mm.loader import Loader

    with progress_bar() as progress:
        task = progress.add_task("Loading and drawing", total=step + 2)
        with Loader(with_all_outputs, rank=0, world_size=1, prefetch=1) as loader:
            batch = next(islice(progress.track(loader, step + 2, task_id=task), step, None), None)
        if batch is None:
            count = loader.stats()["batches"]
            error_type = RecipeError if count else DataError
            raise error_type(f"there is no step {step}: the run has {count} batches")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(viz.page(batch, f"{recipe.name}, step {step}"), "utf-8", "backslashreplace")
        clouds = viz.save_ply(batch, out.with_suffix(".ply"))
        progress.update(task, completed=step + 2)
    if as_json:
        print_json(
            {"page": out, "point_clouds": clouds, "samples": [sample._asdict() for sample in batch.samples]}
        )
    else:
        typer.echo(f"Wrote {', '.join(map(str, [out, *clouds]))}")
