"""The ``dali-mm check`` command, which validates a recipe's data."""

import statistics
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from dali_mm.cli.common import AsJson, RecipePath, Threads, plain_console, print_json, print_notices
from dali_mm.errors import printable
from dali_mm.util.plurals import counted

if TYPE_CHECKING:
    from dali_mm.inspection.check import SourceReport
    from dali_mm.inspection.diagnosis import Verdict

_MAX_LISTED = 10


def check(
    recipe: RecipePath,
    sample: Annotated[
        int | None,
        typer.Option(min=1, help="Read only this many rows of each source and frames of each scene."),
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Read a recipe's data, list what is wrong with it, and test its geometry by reprojection.

    The exit status is 1 if data is damaged, if a scene's views contradict one another, or if a source has no
    usable row.
    """
    from dali_mm.recipe.recipe import Recipe

    loaded_recipe = Recipe.load(recipe)
    from dali_mm.inspection.check import check_sources

    reports = check_sources(loaded_recipe, sample, threads)
    is_sound = all(report.is_sound for report in reports)
    if as_json:
        print_json({"is_sound": is_sound, "sources": {report.name: _as_json(report) for report in reports}})
    else:
        console = plain_console()
        for report in reports:
            _print_findings(console, report)
            print_notices(console, report.notices.summary())
            _print_geometry(console, report)
        conclusion = "No damaged or misread data was found." if is_sound else "Some problems need fixing."
        if is_sound and any(report.notices.summary() for report in reports):
            conclusion = "No damaged data was found, but the notes above say what is not used as it stands."
        console.print(conclusion, style="bold green" if is_sound else "bold red")
    raise typer.Exit(0 if is_sound else 1)


def _as_json(report: "SourceReport") -> dict[str, Any]:
    return {
        **{
            key: getattr(report, key)
            for key in ("is_sound", "rows", "rows_read", "rows_usable", "files_read")
        },
        "distortion_pixels": report.distortion,
        "folders_of_no_layout": report.stray_folders,
        "skipped": dict(Counter(finding.reason for finding in report.findings)),
        "problems": [
            {
                "row": finding.row,
                "reason": finding.reason,
                "is_damage": finding.reason.is_damage,
                "message": printable(finding.message),
            }
            for finding in report.findings
        ],
        "notices": report.notices.summary(),
        "scenes": [
            {
                "row": row,
                "scene": scene,
                "verdict": verdict.kind,
                "reason": verdict.reason,
                "error": verdict.fit.error if verdict.fit else None,
                "error_metres": verdict.fit.error_metres if verdict.fit else None,
                "faults": verdict.faults,
                "mend": verdict.correction,
                "mended_error": verdict.corrected.error if verdict.corrected else None,
                "other_mends": verdict.other_corrections,
            }
            for row, scene, verdict in report.verdicts
        ],
    }


def _print_findings(console: Console, report: "SourceReport") -> None:
    row_counts = f"rows read: {report.rows_read:,} of {report.rows:,}; usable: {report.rows_usable:,}"
    console.print(printable(f"{report.name}: {row_counts}; files read: {report.files_read:,}"), style="bold")
    for reason, count in Counter(finding.reason for finding in report.findings).items():
        console.print(f"  {count:,} {reason}", style="red" if reason.is_damage else "yellow")
        max_shown = _MAX_LISTED if reason.is_damage else 3
        for finding in [skip for skip in report.findings if skip.reason is reason][:max_shown]:
            console.print(f"    row {finding.row}: {printable(finding.message)}")
        if count > max_shown:
            console.print(f"    and {count - max_shown:,} more; use --json to list them all")


def _print_geometry(console: Console, report: "SourceReport") -> None:
    """Prints the reprojection results. Scenes with the same verdict and correction form one entry."""
    groups: dict[tuple[str, str, str], list[tuple[int, str, Verdict]]] = defaultdict(list)
    for row, scene, verdict in report.verdicts:
        groups[verdict.kind, verdict.reason, _yaml_lines(verdict.correction)].append((row, scene, verdict))
    for (kind, reason, mend), entries in sorted(groups.items(), key=lambda group: -len(group[1])):
        verdicts = [verdict for _, _, verdict in entries]
        scenes = counted(len(entries), "scene")
        fits = [verdict.fit for verdict in verdicts if verdict.fit and verdict.fit.overlap]
        first = verdicts[0]
        error = "the views do not overlap" if kind == "fault" else ""
        if fits:
            relative_error = statistics.median(fit.error for fit in fits)
            metres = statistics.median(fit.error_metres for fit in fits)
            error = f"median reprojection error {relative_error:.2%} of depth ({1000 * metres:,.1f} mm)"
        if kind == "consistent":
            console.print(f"  geometry holds in {scenes}: {error}", style="green")
            continue
        title = {"fault": " and ".join(first.faults), "undecided": "cannot tell"}.get(kind, "no fit")
        details = "; ".join(filter(None, (reason, error)))
        console.print(f"  {title} in {scenes}: {details}", style="yellow" if kind == "undecided" else "red")
        for row, scene, _ in entries[:3]:
            console.print(f"    row {row}: {printable(scene)}")
        if first.corrected:
            subject = "this source" if len(entries) == len(report.verdicts) else "a source of these scenes"
            console.print(f"    The error falls to {first.corrected.error:.2%} when {subject} has:")
            console.print(f"      {mend}".replace("\n", "\n      "), style="bold")
            for other_mend in first.other_corrections:
                console.print(
                    "    The views fit equally well with: " + _yaml_lines(other_mend).replace("\n", ", ")
                )


def _yaml_lines(mend: dict[str, Any]) -> str:
    from dali_mm.inspection.survey import inline_yaml

    return "\n".join(f"{key}: {inline_yaml(value)}" for key, value in sorted(mend.items()))
