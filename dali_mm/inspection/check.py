"""Reads a recipe's rows and files as training would, and reprojects its scenes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from dali_mm.core.notice import Notice
from dali_mm.core.render import UNIT, Render
from dali_mm.core.sample import SampleId, Skip
from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.view_map import ViewMap
from dali_mm.inspection.alignment import misalignment
from dali_mm.inspection.diagnosis import Verdict, diagnose
from dali_mm.inspection.opening import opened
from dali_mm.inspection.saturation import saturation_notices
from dali_mm.media.depth import read_depth
from dali_mm.media.rasters import read_raster
from dali_mm.plan.error_budget import ALWAYS_ALLOWED_ROWS
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.decoder import Decoder
from dali_mm.render.job_files import read_jobs, reading_groups
from dali_mm.runtime.batch_maker import recipient_of
from dali_mm.runtime.notices import Notices
from dali_mm.runtime.placement import DEFAULT_RENDERERS
from dali_mm.sources.open import lent_scenes, resolve
from dali_mm.sources.scenes.source import stray_folders
from dali_mm.sources.scenes.video_frames import decoded_frames
from dali_mm.util.progress import progress_bar
from dali_mm.util.threads import Workers, result_of

MAX_REPROJECTED_ROWS = 200
"""The most rows that are reprojected in a source whose rows name their own views.

Such a source can have millions of rows that cover only a few scenes.
"""

_FRAMES_PER_TASK, _VIDEO_FRAMES_PER_TASK = 8, 1024


@dataclass(slots=True)
class SourceReport:
    """The results of checking one source."""

    name: str
    rows: int
    error_budget: float
    lost_rows: int = 0
    """The rows that training would lose, to damage or to limits."""
    rows_read: int = 0
    rows_usable: int = 0
    files_read: int = 0
    distortion: float = 0.0
    """The largest difference, in pixels, between a lens and the pinhole camera that replaces it."""
    stray_folders: Sequence[str] = ()
    """Folders that look like data, but that the source does not read."""
    findings: list[Skip] = field(default_factory=list)
    notices: Notices = field(default_factory=Notices)
    verdicts: list[tuple[int, str, Verdict]] = field(default_factory=list)
    """The row, the scene's name and the verdict of each reprojection."""

    @property
    def is_sound(self) -> bool:
        """Whether the source has enough usable rows, no damaged data and no scene whose views do not fit."""
        is_misread = any(verdict.kind in ("fault", "inconsistent") for _, _, verdict in self.verdicts)
        is_damaged = any(finding.reason.is_damage for finding in self.findings)
        lost = self.lost_rows > max(ALWAYS_ALLOWED_ROWS, self.error_budget * self.rows_read)
        return self.rows_usable > 0 and not (is_misread or is_damaged or lost)


_Outcome = tuple[int, list[DataError]] | tuple[str, Verdict] | list[Notice]
"""A task's result: the number of files read and their errors, a scene's name and its verdict, or notices."""


def check_sources(
    recipe: Recipe, sample: int | None = None, threads: int | None = None
) -> list[SourceReport]:
    """Checks every source of a recipe, and returns a report for each.

    The held-out rows of a source get a report of their own. With ``sample``, only that many evenly spaced
    rows of each source and frames of each scene are read.
    """
    reports = _Checker(recipe, sample, threads).reports()
    if (resolved := resolve(recipe)).holds_rows_out:
        held_out = _Checker(resolved.for_evaluation(), sample, threads).reports()
        reports += [replace(report, name=f"{report.name} (held out)") for report in held_out]
    if scenes := lent_scenes(resolved)[0]:
        lent = _Checker(scenes, sample, threads, is_trained_on=False).reports()
        reports += [replace(report, name=f"{report.name} (scenes_from)") for report in lent]
    return reports


class _Checker:
    def __init__(
        self, recipe: Recipe, sample: int | None, threads: int | None, *, is_trained_on: bool = True
    ) -> None:
        self.schedule = opened(recipe, threads)
        if is_trained_on:
            self.schedule.require_safe_recipe()
        self._sample_size = sample
        # Files are read as a Loader on this machine would read them.
        render = DEFAULT_RENDERERS["cuda" if torch.cuda.is_available() else "cpu"]
        self._recipient = recipient_of(replace(self.schedule.placement, render=render))
        self._thread_local = threading.local()

    def reports(self) -> list[SourceReport]:
        """Checks each source in turn."""
        return [self._source(name) for name in self.schedule.sources]

    def _source(self, name: str) -> SourceReport:
        """Checks one source on a pool of threads, and returns its report."""
        source, threads = self.schedule.sources[name], self.schedule.placement.threads
        report = SourceReport(name, len(source), self.schedule.recipe.error_budget)
        indexes = _evenly_spaced(len(source), self._sample_size)
        report.stray_folders = stray_folders(source)
        report.notices.add(name, None, self.schedule.format.notices)
        report.notices.add(name, None, source.notices)
        reprojected = {indexes[position] for position in _evenly_spaced(len(indexes), MAX_REPROJECTED_ROWS)}
        running: deque[tuple[int, float, Future[_Outcome]]] = deque()
        with progress_bar() as progress, Workers(threads, "worker") as pool:
            bar = progress.add_task(f"Checking {name}", total=len(indexes))

            def wait_until(max_running: int) -> None:
                while len(running) > max_running:
                    row, share, future = running.popleft()
                    _record(report, row, result_of(future, lambda: pool.threads))
                    progress.advance(bar, share)

            for index in indexes:
                row = source.row_at(index)
                tasks = list(self._tasks(report, row, index in reprojected))
                progress.advance(bar, 0 if tasks else 1)
                for task in tasks:
                    running.append((row, 1 / len(tasks), pool.submit(task)))
                    wait_until(4 * threads)
            wait_until(0)
            progress.update(bar, completed=len(indexes))
        report.findings = sorted(dict.fromkeys(report.findings), key=lambda finding: finding.row)
        return report

    def _tasks(self, report: SourceReport, row: int, reprojects: bool) -> Iterator[Callable[[], _Outcome]]:
        """Reads one row into the report, and yields the tasks that read its files and reproject its views."""
        report.rows_read += 1
        try:
            sample = self.schedule.sources[report.name].sample(row)
            report.findings += [Skip(report.name, row, *cause, "listing") for cause in sample.left_out]
            geometry = sample.geometry
            if isinstance(geometry, Scene):
                report.distortion = max(report.distortion, geometry.distortion)
                if without_depth := geometry.frames_without_depth:
                    cause = (
                        f"{geometry.name}: {without_depth} of {len(geometry.frames)} frames have no depth, "
                        "so their masks are all false"
                    )
                    report.findings.append(Skip(report.name, row, Reason.NO_DEPTH, cause, "listing"))
            if geometry is not None:
                if reprojects or isinstance(geometry, Scene):
                    yield partial(_verdict, geometry)
                    yield partial(saturation_notices, geometry)
                indexes = _evenly_spaced(
                    len(geometry.frames), self._sample_size if isinstance(geometry, Scene) else None
                )
                is_video = isinstance(geometry, Scene) and geometry.is_video
                count = _VIDEO_FRAMES_PER_TASK if is_video else _FRAMES_PER_TASK
                for start in range(0, len(indexes), count):
                    yield partial(self._read_frames, geometry, indexes[start : start + count])
            usable, errors = self.schedule.planner.items.build_all(sample, SampleId(report.name, 0, row))
        except DataError as error:
            report.lost_rows += error.reason.is_loss
            report.findings.append(Skip(report.name, row, error.reason, str(error)))
        else:
            report.rows_usable += 1
            report.findings += [Skip(report.name, row, error.reason, str(error)) for error in errors]
            report.notices.add(report.name, row, [notice for part in usable for notice in part.item.notices])
            renders = dict.fromkeys(render for part in usable for render in part.item.renders)
            for group in reading_groups(list(renders)):
                yield partial(self._read_pictures, group)

    def _read_pictures(self, group: Sequence[Render]) -> tuple[int, list[DataError]]:
        if not hasattr(self._thread_local, "decoder"):
            self._thread_local.decoder = Decoder()
        try:
            jobs = read_jobs(group, self.schedule.recipe.accept_truncated, self._recipient)
        except DataError as error:
            return 1, [error.with_traceback(None)]
        return 1, list(self._thread_local.decoder.refusals(jobs).values())

    def _read_frames(self, geometry: Scene | Views, indexes: Sequence[int]) -> _Outcome:
        files_read, errors = 0, []
        for frame in decoded_frames(geometry.frames, indexes):
            try:
                if isinstance(frame, DataError):
                    raise frame
                files_read += 2 if frame.depth else 1
                size = frame.colour.size
                errors += self._read_pictures(
                    [Render(frame.colour, ViewMap.whole(size, size), "cubic", UNIT)]
                )[1]
                _read_whole_depth(frame)
                size = frame.depth_camera.size
                for raster in filter(None, map(frame.raster, self.schedule.format.view_rasters)):
                    files_read += not raster.sky_of
                    read_raster(raster, size, ViewMap.whole(size, size))
            except DataError as error:
                errors.append(error.with_traceback(None))
        return files_read, errors


def _read_whole_depth(frame: Frame) -> None:
    if frame.depth is not None:
        read_depth(frame.depth, ViewMap.whole(frame.depth.size, frame.depth.size))


def _verdict(geometry: Scene | Views) -> _Outcome:
    name = geometry.name if isinstance(geometry, Scene) else geometry.frames[0].colour.blob.name
    verdict = diagnose(geometry)
    if verdict.kind in ("consistent", "undecided") and (pixels := misalignment(geometry)):
        cause = f"its colour lies about {pixels:.0f} pixels off its depth; are `colour_intrinsics` missing?"
        verdict = Verdict("inconsistent", cause, verdict.fit)
    return name, verdict


def _record(report: SourceReport, row: int, outcome: _Outcome) -> None:
    match outcome:
        case (str() as scene, Verdict() as verdict):
            report.verdicts.append((row, scene, verdict))
        case (int() as files, list() as errors):
            report.files_read += files
            report.findings += [Skip(report.name, row, error.reason, str(error)) for error in errors]
        case list() as notices:
            report.notices.add(report.name, row, notices)


def _evenly_spaced(count: int, max_count: int | None) -> Sequence[int]:
    if max_count is None or count <= max_count:
        return range(count)
    return list(np.linspace(0, count - 1, max_count).astype(int).tolist())
