"""Reads a recipe's rows and files as training would, and reprojects its scenes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from rich.markup import escape

from dali_mm.core.render import UNIT, Render
from dali_mm.core.sample import Frame, SampleId, Scene, Skip, Views
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.view_map import ViewMap
from dali_mm.inspection.diagnosis import Verdict, diagnose
from dali_mm.inspection.opening import opened
from dali_mm.media.depth import read_depth
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.decoder import Decoder
from dali_mm.render.jobs import read_jobs, reading_groups
from dali_mm.util.progress import progress_bar
from dali_mm.util.threads import Workers, result_of

MAX_REPROJECTED_ROWS = 200
"""Of a source whose rows name their own views. Such rows run to millions, over few scenes."""

_FRAMES_A_TASK = 8


@dataclass(slots=True)
class SourceReport:
    name: str
    rows: int
    rows_read: int = 0
    rows_usable: int = 0
    files_read: int = 0
    distortion: float = 0.0
    strays: Sequence[Path] = ()
    findings: list[Skip] = field(default_factory=list)
    verdicts: list[tuple[int, str, Verdict]] = field(default_factory=list)
    """With each one's row and scene."""

    @property
    def is_sound(self) -> bool:
        is_misread = any(verdict.kind in ("fault", "inconsistent") for _, _, verdict in self.verdicts)
        return self.rows_usable > 0 and not is_misread and not any(f.reason.is_damage for f in self.findings)


_Outcome = tuple[int, list[DataError]] | tuple[str, Verdict]
"""How many files were read and what was wrong with them, or a scene's name and verdict."""


def check_sources(
    recipe: Recipe, sample: int | None = None, threads: int | None = None
) -> list[SourceReport]:
    """With ``sample``, only that many rows of each source and frames of each scene, evenly spread."""
    checker = _Checker(recipe, sample, threads)
    return [checker.source(name) for name in checker.schedule.sources]


class _Checker:
    def __init__(self, recipe: Recipe, sample: int | None, threads: int | None) -> None:
        self.schedule, self._sample = opened(recipe, threads), sample
        self._own = threading.local()

    def source(self, name: str) -> SourceReport:
        source, threads = self.schedule.sources[name], self.schedule.placement.threads
        report, places = SourceReport(name, len(source)), _spread(len(source), self._sample)
        report.strays = source.strays
        reprojected = {places[index] for index in _spread(len(places), MAX_REPROJECTED_ROWS)}
        running: deque[tuple[int, float, Future[_Outcome]]] = deque()
        with progress_bar() as progress, Workers(threads, "worker") as pool:
            bar = progress.add_task(escape(f"Checking {name}"), total=len(places))

            def wait_until(left: int) -> None:
                while len(running) > left:
                    row, share, future = running.popleft()
                    _record(report, row, result_of(future, lambda: pool.threads))
                    progress.advance(bar, share)

            for place in places:
                row = source.row_at(place)
                tasks = list(self._tasks(report, row, place in reprojected))
                progress.advance(bar, not tasks)
                for task in tasks:
                    running.append((row, 1 / len(tasks), pool.submit(task)))
                    wait_until(4 * threads)
            wait_until(0)
            progress.update(bar, completed=len(places))
        report.findings = sorted(dict.fromkeys(report.findings), key=lambda finding: finding.row)
        return report

    def _tasks(self, report: SourceReport, row: int, reprojects: bool) -> Iterator[Callable[[], _Outcome]]:
        report.rows_read += 1
        try:
            sample = self.schedule.sources[report.name].sample(row)
            report.findings += [Skip(report.name, row, *cause, "listing") for cause in sample.left_out]
            part = sample.geometry
            if isinstance(part, Scene):
                report.distortion = max(report.distortion, part.distortion)
                if bare := part.frames_without_depth:
                    cause = f"{part.name}: {bare} of {len(part.frames)} frames have no depth, so false masks"
                    report.findings.append(Skip(report.name, row, Reason.NO_DEPTH, cause, "listing"))
            if part is not None:
                if reprojects or isinstance(part, Scene):
                    yield partial(_verdict, part)
                places = _spread(len(part.frames), self._sample if isinstance(part, Scene) else None)
                for start in range(0, len(places), _FRAMES_A_TASK):
                    yield partial(self._read_frames, part, places[start : start + _FRAMES_A_TASK])
            item = self.schedule.planner.items.build(sample, SampleId(report.name, 0, row)).item
        except DataError as error:
            report.findings.append(Skip(report.name, row, error.reason, str(error)))
        else:
            report.rows_usable += 1
            for group in reading_groups(list(dict.fromkeys(item.renders))):
                yield partial(self._read_pictures, group)

    def _read_pictures(self, group: Sequence[Render]) -> tuple[int, list[DataError]]:
        if not hasattr(self._own, "decoder"):
            self._own.decoder = Decoder()
        try:
            jobs = read_jobs(group, self.schedule.recipe.accept_truncated)
        except DataError as error:
            return 1, [error.with_traceback(None)]
        return 1, list(self._own.decoder.refusals(jobs).values())

    def _read_frames(self, part: Scene | Views, places: Sequence[int]) -> _Outcome:
        count, errors = 0, []
        for place in places:
            try:
                frame = part.frames[place]
                count, size = count + 1 + bool(frame.depth), frame.colour.size
                errors += self._read_pictures(
                    [Render(frame.colour, ViewMap.whole(size, size), "cubic", UNIT)]
                )[1]
                _read_whole_depth(frame)
            except DataError as error:
                errors.append(error.with_traceback(None))
        return count, errors


def _read_whole_depth(frame: Frame) -> None:
    if frame.depth is not None:
        read_depth(frame.depth, ViewMap.whole(frame.depth.size, frame.depth.size))


def _verdict(part: Scene | Views) -> _Outcome:
    return part.name if isinstance(part, Scene) else part.frames[0].colour.blob.name, diagnose(part)


def _record(report: SourceReport, row: int, outcome: _Outcome) -> None:
    match outcome:
        case (str() as scene, Verdict() as verdict):
            report.verdicts.append((row, scene, verdict))
        case (int() as files, list() as errors):
            report.files_read += files
            report.findings += [Skip(report.name, row, error.reason, str(error)) for error in errors]


def _spread(count: int, most: int | None) -> Sequence[int]:
    if most is None or count <= most:
        return range(count)
    return list(np.linspace(0, count - 1, most).astype(int).tolist())
