"""``dali-mm check``"""

import statistics
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from dali_mm.cli.common import AsJson, RecipePath, Threads, plain_console, print_json, printable

if TYPE_CHECKING:
    from dali_mm.inspection.check import SourceReport
    from dali_mm.inspection.diagnosis import Verdict

_LISTED = 10


def check(
    recipe: RecipePath,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Read only this many rows of a source and frames of a scene.")
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Read a recipe's data, list what is wrong with it, and test its geometry by reprojection.

    Exits with 1 for damaged data, views that do not fit one another, or a source with no usable row.
    """
    from dali_mm.recipe.recipe import Recipe

    checked = Recipe.load(recipe)
    from dali_mm.inspection.check import check_sources

    reports = check_sources(checked, sample, threads)
    is_sound = all(report.is_sound for report in reports)
    if as_json:
        print_json({"is_sound": is_sound, "sources": {report.name: _as_data(report) for report in reports}})
    else:
        console = plain_console()
        for report in reports:
            _print_findings(console, report)
            _print_geometry(console, report)
        verdict = "No damage or misreading was found." if is_sound else "There are faults to mend."
        console.print(verdict, style="bold green" if is_sound else "bold red")
    raise typer.Exit(0 if is_sound else 1)


def _as_data(report: "SourceReport") -> dict[str, Any]:
    return {
        **{
            key: getattr(report, key)
            for key in ("is_sound", "rows", "rows_read", "rows_usable", "files_read")
        },
        "distortion_pixels": report.distortion,
        "folders_of_no_layout": report.strays,
        "skipped": dict(Counter(finding.reason for finding in report.findings)),
        "problems": [
            {"row": one.row, "reason": one.reason, "is_damage": one.reason.is_damage, "message": one.message}
            for one in report.findings
        ],
        "scenes": [
            {
                "row": row,
                "scene": scene,
                "verdict": verdict.kind,
                "reason": verdict.reason,
                "error": verdict.fit and verdict.fit.error,
                "error_metres": verdict.fit and verdict.fit.error_metres,
                "faults": verdict.faults,
                "mend": verdict.mend,
                "mended_error": verdict.mended and verdict.mended.error,
                "other_mends": verdict.other_mends,
            }
            for row, scene, verdict in report.verdicts
        ],
    }


def _print_findings(console: Console, report: "SourceReport") -> None:
    read = f"rows read: {report.rows_read:,} of {report.rows:,}; usable: {report.rows_usable:,}"
    console.print(printable(f"{report.name}: {read}; files read: {report.files_read:,}"), style="bold")
    for folder in report.strays[:_LISTED]:
        console.print(f"  left out, since it fits no layout: {printable(folder)}", style="yellow")
    for reason, count in Counter(finding.reason for finding in report.findings).items():
        console.print(f"  {count:,} {reason}", style="red" if reason.is_damage else "yellow")
        shown = _LISTED if reason.is_damage else 3
        for finding in [one for one in report.findings if one.reason is reason][:shown]:
            console.print(f"    row {finding.row}: {printable(finding.message)}")
        if count > shown:
            console.print(f"    and {count - shown:,} more, which --json lists")


def _print_geometry(console: Console, report: "SourceReport") -> None:
    from dali_mm.inspection.found import counted

    groups: dict[tuple[str, str, str], list[tuple[int, str, Verdict]]] = defaultdict(list)
    for entry in report.verdicts:
        groups[entry[2].kind, entry[2].reason, _lines(entry[2].mend)].append(entry)
    for (kind, reason, mend), entries in sorted(groups.items(), key=lambda group: -len(group[1])):
        verdicts, scenes = [verdict for _, _, verdict in entries], counted(len(entries), "scene")
        fits, first = (
            [verdict.fit for verdict in verdicts if verdict.fit and verdict.fit.overlap],
            verdicts[0],
        )
        error = "its views miss one another" if kind == "fault" else ""
        if fits:
            share, metres = (
                statistics.median(getattr(f, key) for f in fits) for key in ("error", "error_metres")
            )
            error = f"median reprojection error {share:.2%} of depth ({1000 * metres:,.1f} mm)"
        if kind == "consistent":
            console.print(f"  geometry holds in {scenes}: {error}", style="green")
            continue
        title = {"fault": " and ".join(first.faults), "undecided": "cannot tell"}.get(kind, "no fit")
        details = "; ".join(filter(None, (reason, error)))
        console.print(f"  {title} in {scenes}: {details}", style="yellow" if kind == "undecided" else "red")
        for row, scene, _ in entries[:3]:
            console.print(f"    row {row}: {printable(scene)}")
        if first.mended:
            where = "this source" if len(entries) == len(report.verdicts) else "a source of these scenes"
            console.print(f"    The error falls to {first.mended.error:.2%} when {where} has:")
            console.print(f"      {mend}".replace("\n", "\n      "), style="bold")
            for other in first.other_mends:
                console.print("    The views fit as well with: " + _lines(other).replace("\n", ", "))


def _lines(mend: dict[str, Any]) -> str:
    from dali_mm.inspection.survey import flow

    return "\n".join(f"{key}: {flow(value)}" for key, value in sorted(mend.items()))
