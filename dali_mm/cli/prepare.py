"""``dali-mm prepare``"""

from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, RecipePath, Threads, plain_console, print_json, printable

_LISTED = 20


class DepthStorage(str, Enum):
    KEEP = "keep"
    TIFF = "tiff"


def prepare(
    recipe: RecipePath,
    out: Annotated[str, typer.Argument(help="A new folder or a URL; or one that was begun, to go on.")],
    max_side: Annotated[
        int | None, typer.Option(min=16, help="Shrink images and depth to this longest side. K follows.")
    ] = None,
    depth: Annotated[
        DepthStorage, typer.Option(help="tiff is lossless Deflate, which a GPU decodes.")
    ] = DepthStorage.KEEP,
    shard_mb: Annotated[float, typer.Option(min=0.001, help="About how large a shard is.")] = 512,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Write a recipe's rows and media as indexed tar shards. Under torchrun, the ranks share the work."""
    from dali_mm.preparation.prepare import Preparation
    from dali_mm.recipe.files import RECIPE_NAME
    from dali_mm.recipe.options import as_location
    from dali_mm.storage.locations import inside

    place = as_location(out)
    place = place.expanduser() if isinstance(place, Path) else place
    sources = Preparation(place, max_side, depth.value, int(shard_mb * 1e6), threads).run(recipe)
    problems = {one.name: sorted(set(map(str, one.problems))) for one in sources}
    if as_json:
        reports = [asdict(one) | {"problems": problems[one.name]} for one in sources]
        print_json({"recipe": inside(place, RECIPE_NAME), "sources": reports})
        return
    console = plain_console()
    for one in sources:
        console.print(
            f"{printable(one.name)}: {one.shards} new shards ({one.bytes / 1e6:,.0f} MB, {one.rows:,} rows, "
            f"{one.frames:,} posed frames)"
            + f"; {one.shards_kept} were there, and were not read again"
            * bool(one.shards_kept)
        )
        if own := problems[one.name]:
            console.print(f"  {len(own)} rows or files are damaged, and will be skipped as the raw ones are:")
        for problem in own[:_LISTED]:
            console.print(f"  {printable(problem)}")
    console.print(f"The recipe that reads them: {inside(place, RECIPE_NAME)}")
