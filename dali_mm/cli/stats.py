"""The ``dali-mm stats`` command, which forecasts a run without decoding any media."""

import math
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from dali_mm.cli.common import AsJson, RecipePath, plain_console, print_json, print_notices
from dali_mm.errors import RecipeError, printable

_BAR_WIDTH = 40


def stats(
    recipe: RecipePath,
    steps: Annotated[int, typer.Option(min=1, help="The number of steps to plan.")] = 200,
    whole: Annotated[bool, typer.Option("--all", help="Plan a finite run to its end.")] = False,
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks that share the data.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Plan batches without decoding them, and print statistics about the run.

    The report gives sample lengths, each source's share, fill, the steps in an epoch and the memory of a
    batch. For several ranks, it also gives their imbalance. The exit status is 1 if no sample can be planned.
    """
    from dali_mm.recipe.recipe import Recipe

    loaded_recipe = Recipe.load(recipe)
    if whole and loaded_recipe.epochs is None:
        raise RecipeError("--all: the run is endless; set `epochs` in the recipe, or use --steps instead")
    from dali_mm.inspection.forecast import forecast

    report = forecast(loaded_recipe, None if whole else steps, world_size)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    raise typer.Exit(0 if report["samples"] else 1)


def _print_report(report: dict[str, Any]) -> None:
    console, unit, sizes = plain_console(), report["unit"], report["batch_bytes"]
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in report["skipped"].items())
    whole_run = ", the whole run" if report["is_whole_run"] else ""
    about = "" if report["is_whole_run"] else "about "
    console.print(
        f"{report['batches']:,} steps{whole_run}: "
        f"{report['samples']:,} samples, fill {report['fill']:.1%}\n"
        f"steps in an epoch: {about}{_format_steps(report['steps_per_epoch'])}\n"
        f"memory of a batch: {sizes['mean'] / 2**20:,.1f} MiB on average, "
        f"{sizes['max'] / 2**20:,.1f} at most\n"
        f"skipped: {skipped or 'nothing'}\n"
    )
    if imbalance := report["imbalance"]:
        ranks, excess = imbalance["ranks"], imbalance["excess"]
        console.print(f"the slowest of {ranks} ranks has {excess:.1%} more work than the mean\n")
    table = Table(
        "source", "rows", f"of {report['weigh_by']}", "target", f"of {unit}", "steps per pass", box=None
    )
    for name, source in report["sources"].items():
        shares = (f"{source[key]:.1%}" for key in ("share", "target_share", "token_share"))
        table.add_row(
            Text(printable(name)), f"{source['rows']:,}", *shares, _format_steps(source["steps_per_pass"])
        )
    console.print(table)
    print_notices(console, report["notices"])
    for name, source in report["sources"].items():
        if lengths := source["lengths"]:
            percentiles = f"median {lengths['median']:,}, 95% up to {lengths['p95']:,}"
            console.print(f"\n{printable(name)}: {unit} in a sample; {percentiles}", style="bold")
            max_count = max(count for _, _, count in lengths["bins"])
            for low, high, count in lengths["bins"]:
                bar = "#" * math.ceil(_BAR_WIDTH * count / max_count)
                console.print(f"{low:>9,} to {high:<9,}{bar} {count:,}")


def _format_steps(count: float | None) -> str:
    return "unknown" if count is None else f"{count:,.1f}".removesuffix(".0")
