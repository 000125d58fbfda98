"""The ``dali-mm demo`` command, which generates a small dataset and loads it."""

from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.drive import drive
from dali_mm.errors import RecipeError
from dali_mm.util.progress import progress_bar

_SCENES, _FRAMES = 3, 24
_CPU_OPERATOR_STEPS = 4
"""The most batches that are timed when DALI's operators run on the CPU, where they are slow."""


def demo(
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write the dataset to.")] = Path(
        "dali-mm-demo"
    ),
    steps: Annotated[int, typer.Option(min=1, help="The number of batches to time.")] = 30,
) -> None:
    """Render a small dataset, load it with each renderer, and save a picture of one batch."""
    from dali_mm.demo.dataset import write_dataset
    from dali_mm.loader import Loader
    from dali_mm.viz.contact_sheet import contact_sheet

    marker = out / ".dali-mm-demo"
    if out.is_dir() and any(out.iterdir()) and not marker.exists():
        raise RecipeError(f"--out: {out} holds files that the demo did not write; name a new or empty folder")
    out.mkdir(parents=True, exist_ok=True)
    marker.touch()
    with progress_bar() as progress:
        task = progress.add_task("Ray-casting rooms", total=_SCENES * _FRAMES)
        recipe = write_dataset(out, _SCENES, _FRAMES, lambda: progress.advance(task))
    typer.echo(f"Wrote {_SCENES} rooms of {_FRAMES} frames, conversations about them, and {recipe}")
    (out / "pipelines").mkdir(exist_ok=True)
    for bundled_recipe in (files("dali_mm.demo") / "pipelines").iterdir():
        (out / "pipelines" / bundled_recipe.name).write_text(
            bundled_recipe.read_text().replace("../dali-mm-demo/", "../")
        )
    typer.echo(f"A ready-made recipe for each trainer is in {out / 'pipelines'}")

    typer.echo("Loading one batch (the first run on a machine compiles the kernels)")
    with Loader(recipe) as loader:
        batch = max(islice(loader, 6), key=lambda batch: batch.img_per_seq_lens[0])
        contact_sheet(batch).save(out / "batch.png")

    for render, device in (("host", "cpu"), ("dali", "auto")):
        with Loader(recipe, render=render, device=device) as loader:
            is_slow = render == "dali" and loader.device.type == "cpu"
            stats = drive(loader, min(steps, _CPU_OPERATOR_STEPS) if is_slow else steps, f"render={render}")
        typer.echo(
            f"render={render} on {loader.device}: {stats['frames_per_second']:.1f} frames/s, "
            f"{stats['tokens_per_second']:,.0f} tokens/s, fill {stats['fill']:.1%}"
            + (" (this renderer is meant for a GPU)" if is_slow else "")
        )
    typer.echo(f"A picture of one batch is in {out / 'batch.png'}")
