"""The ``dali-mm prepare`` command, which converts a recipe's data into shards."""

from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, RecipePath, Threads, plain_console, print_json
from dali_mm.errors import printable
from dali_mm.util.plurals import counted

_MAX_LISTED = 20


class Encoding(str, Enum):
    """The values of ``--depth`` and ``--colour``: keep each file's format, or convert it to TIFF."""

    KEEP = "keep"
    TIFF = "tiff"


def prepare(
    recipe: RecipePath,
    out: Annotated[
        str, typer.Argument(help="The output folder or URL. Name an unfinished one to resume it.")
    ],
    max_side: Annotated[
        int | None,
        typer.Option(
            min=16, help="Shrink images and depth to this longest side in pixels, and scale intrinsics."
        ),
    ] = None,
    depth: Annotated[
        Encoding,
        typer.Option(help="How to store depth. tiff is lossless Deflate TIFF, which a GPU decodes."),
    ] = Encoding.KEEP,
    colour: Annotated[
        Encoding,
        typer.Option(help="How to store images that are not JPEGs. A GPU decodes tiff, but not PNG."),
    ] = Encoding.KEEP,
    video_fps: Annotated[
        float | None,
        typer.Option(min=0.001, help="Store video as this many JPEG frames a second, within --max-side."),
    ] = None,
    shard_mb: Annotated[float, typer.Option(min=0.001, help="The approximate size of a shard, in MB.")] = 512,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Write a recipe's rows and media as indexed tar shards. Under torchrun, the ranks share the work."""
    from dali_mm.preparation.prepare import Preparation
    from dali_mm.recipe.files import RECIPE_NAME
    from dali_mm.recipe.options import as_location
    from dali_mm.storage.locations import inside

    location = as_location(out)
    location = location.expanduser() if isinstance(location, Path) else location
    preparation = Preparation(
        location, max_side, depth.value, int(shard_mb * 1e6), threads, colour.value, video_fps
    )
    sources = preparation.run(recipe)
    problems = {source.name: sorted(set(map(str, source.problems))) for source in sources}
    if as_json:
        reports = [
            asdict(source) | {"problems": problems[source.name], "lost": len(source.lost)}
            for source in sources
        ]
        print_json({"recipe": inside(location, RECIPE_NAME), "sources": reports})
        return
    console = plain_console()
    for source in sources:
        summary = (
            f"{printable(source.name)}: {counted(source.shards, 'new shard')} "
            f"({source.bytes / 1e6:,.0f} MB, {counted(source.rows, 'row')}, "
            f"{counted(source.frames, 'posed frame')})"
        )
        if source.shards_kept:
            summary += f"; {source.shards_kept} already existed and were kept"
        console.print(summary)
        if source_problems := problems[source.name]:
            console.print(
                f"  {len(source_problems)} damaged rows or files will be skipped as the raw ones are:"
            )
        for problem in source_problems[:_MAX_LISTED]:
            console.print(f"  {printable(problem)}")
    console.print(f"The recipe that reads the shards is {inside(location, RECIPE_NAME)}")
