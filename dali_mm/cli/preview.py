"""``dali-mm preview``"""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, RecipePath, print_json
from dali_mm.errors import DataError, RecipeError
from dali_mm.util.progress import progress_bar


def preview(
    recipe: RecipePath,
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write.")] = Path("preview.html"),
    step: Annotated[int, typer.Option(min=0, help="Which batch, from 0.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write one batch as a self-contained page, and each of its scenes as a point cloud beside it."""
    from dali_mm.recipe.recipe import Recipe

    if out.suffix.lower() == ".ply" or out.is_dir():
        raise typer.BadParameter("it names the page; the point cloud goes beside it", param_hint="--out")
    given = Recipe.load(recipe)
    checked = given.model_copy(update={"outputs": given.outputs.model_copy(update={"omit": ()})})
    from dali_mm import viz
    from dali_mm.loader import Loader

    with progress_bar() as progress:
        task = progress.add_task("Loading and drawing", total=step + 2)
        with Loader(checked, rank=0, world_size=1, prefetch=1) as loader:
            batch = next(islice(progress.track(loader, step + 2, task_id=task), step, None), None)
        if batch is None:
            error = RecipeError if (count := loader.stats()["batches"]) else DataError
            raise error(f"there is no step {step}: the run has {count} batches")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(viz.page(batch, f"{recipe.name}, step {step}"), "utf-8", "backslashreplace")
        clouds = viz.save_ply(batch, out.with_suffix(".ply"))
        progress.update(task, completed=step + 2)
    if as_json:
        print_json({"page": out, "point_clouds": clouds, "samples": [one._asdict() for one in batch.samples]})
    else:
        typer.echo(f"Wrote {', '.join(map(str, [out, *clouds]))}")
