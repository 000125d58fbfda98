"""``dali-mm init``"""

import logging
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, plain_console, print_json, printable
from dali_mm.errors import RecipeError
from dali_mm.util.progress import progress_bar


def init(
    path: Annotated[Path, typer.Argument(help="A scene, a folder of scenes, or a file or folder of rows.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The recipe to write.")] = Path("recipe.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Write over a file that is there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Look at a folder or file, say what is there, and write a commented recipe for it.

    Exits with 1 if it finds nothing, or if the recipe needs editing before it can be used.
    """
    if out.exists() and not force:
        raise RecipeError(f"--out: {out} is there already; name another file, or give --force")
    from dali_mm.inspection.survey import recipe_text, survey

    # It opens each source many times, and reports itself.
    logging.getLogger("dali_mm").setLevel(logging.ERROR)
    with progress_bar() as progress:
        task = progress.add_task("Looking", total=None)
        sources = survey(path.expanduser())
        progress.remove_task(task)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(recipe_text(sources, Path(os.path.abspath(out)).parent), "utf-8")
    is_ready = all(found.is_ready for found in sources if found.format == sources[0].format)
    if as_json:
        entries = [
            {"source": f.source, "format": f.format, "summary": f.summary, "doubts": f.doubts}
            for f in sources
        ]
        print_json({"recipe": out, "is_ready": is_ready, "sources": entries})
    else:
        console = plain_console()
        for found in sources:
            aside = "" if found.format == sources[0].format else " (for another format, so left as a comment)"
            console.print(printable(f"{found.source['path']}: {found.summary}{aside}"))
            for doubt in found.doubts:
                console.print(f"  {printable(doubt)}", style="yellow")
        first = "" if is_ready else "edit it, then "
        console.print(f"Wrote {out}. Next: {first}dali-mm check {shlex.quote(str(out))}")
    raise typer.Exit(0 if is_ready else 1)
