"""``dali-mm stats``"""

from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from dali_mm.cli.common import AsJson, RecipePath, plain_console, print_json, printable
from dali_mm.errors import RecipeError

_BAR = 40


def stats(
    recipe: RecipePath,
    steps: Annotated[int, typer.Option(min=1, help="Steps to plan.")] = 200,
    whole: Annotated[bool, typer.Option("--all", help="Plan a finite run to its end.")] = False,
    world_size: Annotated[int, typer.Option(min=1, help="Ranks that share the data.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Plan without decoding, and print lengths, the mix, fill, steps in an epoch and memory of a batch.

    Exits with 1 if no sample can be planned.
    """
    from dali_mm.recipe.recipe import Recipe

    checked = Recipe.load(recipe)
    if whole and checked.epochs is None:
        raise RecipeError("--all: the run is endless; set `epochs` in the recipe, or give --steps")
    from dali_mm.inspection.forecast import forecast

    report = forecast(checked, None if whole else steps, world_size)
    if as_json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(0 if report["samples"] else 1)


def _print(report: dict[str, Any]) -> None:
    console, unit, sizes = plain_console(), report["unit"], report["batch_bytes"]
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in report["skipped"].items())
    console.print(
        f"{report['batches']:,} steps{', the whole run' * report['is_whole_run']}: "
        f"{report['samples']:,} samples, fill {report['fill']:.1%}\n"
        f"steps in an epoch: {'about ' * (not report['is_whole_run'])}{_steps(report['steps_per_epoch'])}\n"
        f"memory of a batch: {sizes['mean'] / 2**20:,.1f} MiB on average, "
        f"{sizes['max'] / 2**20:,.1f} at most\n"
        f"skipped: {skipped or 'nothing'}\n"
    )
    table = Table("source", "rows", "of samples", "target", f"of {unit}", "steps a pass", box=None)
    for name, own in report["sources"].items():
        shares = (f"{own[key]:.1%}" for key in ("share", "target_share", "token_share"))
        table.add_row(Text(printable(name)), f"{own['rows']:,}", *shares, _steps(own["steps_per_pass"]))
    console.print(table)
    for name, own in report["sources"].items():
        if lengths := own["lengths"]:
            middle = f"median {lengths['median']:,}, 95% up to {lengths['p95']:,}"
            console.print(f"\n{printable(name)}: {unit} in a sample; {middle}", style="bold")
            most = max(count for _, _, count in lengths["bins"])
            for low, high, count in lengths["bins"]:
                console.print(f"{low:>9,} to {high:<9,}{'#' * -(-_BAR * count // most)} {count:,}")


def _steps(count: float | None) -> str:
    return "unknown" if count is None else f"{count:,.1f}".removesuffix(".0")
