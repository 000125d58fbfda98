"""The ``dali-mm init`` command, which writes a first recipe for a dataset."""

import logging
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from dali_mm.cli.common import AsJson, plain_console, print_json
from dali_mm.errors import RecipeError, printable
from dali_mm.util.progress import progress_bar


def init(
    path: Annotated[
        Path, typer.Argument(help="A scene, a folder or zip of scenes, or a file or folder of rows.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The recipe file to write.")] = Path("recipe.yaml"),
    model: Annotated[
        str | None,
        typer.Option(
            help="Write a recipe that fine-tunes this model of transformers: a Hub name or a folder."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the recipe file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Inspect a folder or file, report the data in it, and write a commented recipe for that data.

    The exit status is 1 if no data is found, or if the recipe needs editing before it can be used.
    """
    if out.exists() and not force:
        raise RecipeError(f"--out: {out} already exists; name another file, or pass --force to overwrite it")
    from dali_mm.inspection.fine_tuning import settings_for_model
    from dali_mm.inspection.rehearsal import add_notices
    from dali_mm.inspection.survey import recipe_text, survey

    # Silence warnings: the survey opens each source many times, and reports the problems itself.
    logger = logging.getLogger("dali_mm")
    with progress_bar() as progress, ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        task = progress.add_task("Inspecting", total=None)
        proposals = survey(path.expanduser(), captions_are_answers=bool(model))
        settings = settings_for_model(model, proposals) if model else {}
        add_notices(proposals, settings)
        progress.remove_task(task)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(recipe_text(proposals, Path(os.path.abspath(out)).parent, settings), "utf-8")
    is_ready = all(proposal.is_ready for proposal in proposals if proposal.format == proposals[0].format)
    if as_json:
        entries = [
            {
                "source": proposal.source,
                "format": proposal.format,
                "summary": proposal.summary,
                "doubts": proposal.doubts,
            }
            for proposal in proposals
        ]
        print_json({"recipe": out, "is_ready": is_ready, "sources": entries})
    else:
        console = plain_console()
        for proposal in proposals:
            note = (
                "" if proposal.format == proposals[0].format else " (commented out: it needs another format)"
            )
            console.print(printable(f"{proposal.source['path']}: {proposal.summary}{note}"))
            for doubt in proposal.doubts:
                console.print(f"  {printable(doubt)}", style="yellow")
        edit_hint = "" if is_ready else "edit it, then "
        console.print(f"Wrote {out}. Next: {edit_hint}dali-mm check {shlex.quote(str(out))}")
    raise typer.Exit(0 if is_ready else 1)
