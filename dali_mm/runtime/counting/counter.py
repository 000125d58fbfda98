"""Finds the step at which all ranks of a finite run end.

First every row is measured once. The ranks divide that work, and each takes over whatever no other rank has
finished, so none depends on another. Then each rank packs the sizes of its own rows, and takes the largest of
all ranks' counts. Results pass through the cache on disk, and through the process group's store if there is
one.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from dali_mm.core.format import Format
from dali_mm.core.position import Position
from dali_mm.core.sample import Source
from dali_mm.plan.checkpoint.key import ResumeKey
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.planner import Planner
from dali_mm.plan.row_sizes import RowSizes
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.runtime.counting.blocks import Block, SourceBlocks
from dali_mm.runtime.counting.board import Board
from dali_mm.runtime.counting.processes import ForkedFunction, visit_all
from dali_mm.runtime.counting.task import CountTask
from dali_mm.runtime.placement import Placement
from dali_mm.storage.cache import find_array, forget, store_array
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import digest, draws
from dali_mm.util.threads import stop_if_asked

_CACHED_FROM_ROWS = 1000
FORKED_FROM_ROWS = 2000
_RULES_VERSION = 7
"""The version of the rules by which rows are measured and packed. It is part of every name in the cache."""
_KEYS_OF_THE_ORDER = ("seed", "epochs", "shuffle", "name", "weight", "repeat")
"""The settings that decide when a row is drawn, but not how long it is."""
_POLL_SECONDS = 0.05
PATIENCE_SECONDS = 10.0


class BatchCounter:
    """Starts counts of a run's batches. Those of large runs, and the sizes of their rows, are cached."""

    def __init__(
        self,
        recipe: ResolvedRecipe,
        sources: Mapping[str, Source],
        format_: Format,
        placement: Placement,
        key: ResumeKey,
        can_fork: bool,
    ) -> None:
        # Counting skips damaged rows. With ``on_error: raise``, the run itself raises when it reaches them.
        self._recipe = recipe.model_copy(update={"on_error": "skip"})
        self._sources, self._format, self._key = sources, format_, key
        self._rank, self._world_size = placement.rank, placement.world_size
        self._entries = dict(zip(sources, recipe.sources, strict=True))
        passes = {name: (recipe.epochs or 0) * entry.repeat for name, entry in self._entries.items()}
        self._drawn_rows = sum(len(source) * passes[name] for name, source in sources.items())
        self._processes = placement.threads if can_fork and self._drawn_rows >= FORKED_FROM_ROWS else 0
        self._locations = [
            [str(value) for key, value in entry if key not in _KEYS_OF_THE_ORDER and _names_locations(value)]
            for entry in recipe.sources
        ]
        limits = [limit.maximum for limit in Limit]
        self._environment = version("dali-mm"), _RULES_VERSION, str(recipe.folder), limits
        self._contents = [source.contents for source in sources.values()]
        self._used_names: set[str] = set()

    def start(self, start_of: Callable[[int], Position]) -> CountTask:
        """Begins to count in the background. ``start_of`` returns the position from which a rank starts."""
        run = digest(self._key.run, self._key.sources, self._locations, self._world_size)
        start = start_of(self._rank)
        board = Board(
            f"count/{digest(run, start.step, str(start.end), start.first_epoch):x}",
            is_shared=self._world_size > 1,
        )
        board.post(f"counting/{self._rank}")
        total = sum(map(len, self._sources.values())) + self._drawn_rows
        return CountTask(partial(self._count, run, start_of), total, board)

    def forget(self) -> None:
        """Removes the cached sizes and counts that this counter has used, so that none is used again."""
        for name in list(self._used_names):
            forget(name)

    def _count(self, run: int, start_of: Callable[[int], Position], task: CountTask) -> int:
        try:
            sizes, sizes_digest = self._row_sizes(task)
            ends, done_rows, started = [], task.done_rows, time.monotonic()
            deadline = math.inf
            for turn in range(self._world_size):
                rank = (self._rank + turn) % self._world_size
                start = start_of(rank)
                name = f"count {digest(run, sizes_digest, rank, start, self._environment):x}"
                ends.append(self._end_of_rank(task, rank, start, sizes, name, deadline))
                if not turn:  # The other ranks take about as long as this one, unless they have died.
                    deadline = 2 * time.monotonic() - started + PATIENCE_SECONDS
                task.done_rows = done_rows + self._drawn_rows * (turn + 1) // self._world_size
            return max(ends)
        finally:
            task.board.post(f"stopped/{self._rank}")

    def _row_sizes(self, task: CountTask) -> tuple[dict[str, RowSizes], int]:
        """Returns the sizes of each source's rows, and a digest of them."""
        items = ItemBuilder(self._recipe, self._format)
        sources = [
            SourceBlocks(name, source, items, self._entries[name].has_urls)
            for name, source in self._sources.items()
        ]
        places = [(index, start) for index, blocks in enumerate(sources) for start in blocks.starts]
        others = [place for number, place in enumerate(places) if number % self._world_size != self._rank]
        # Ranks that take over should not all take the same block.
        draws("others", self._rank).shuffle(others)
        names = [self._name_of_sizes(index) for index in range(len(sources))]
        found: dict[tuple[int, int], Block] = {}

        def measure(index: int, start: int) -> bytes:
            return sources[index].measure(start, task.advance).encoded()

        def visit(place: tuple[int, int], measure: Callable[..., bytes]) -> None:
            index, start = place
            name = f"{names[index]} from {start}"
            block = self._block(task, sources[index], start, name, partial(measure, *place))
            found[place] = replace(block, files=[])

        visit_all([*places[self._rank :: self._world_size], *others], visit, measure, task, self._processes)
        sizes = {
            blocks.name: RowSizes(
                blocks.name, blocks.block_rows, (found[index, start].sizes for start in blocks.starts)
            )
            for index, blocks in enumerate(sources)
        }
        return sizes, digest([found[place].checksum for place in places])

    def _block(
        self, task: CountTask, blocks: SourceBlocks, start: int, name: str, measure: Callable[[], bytes]
    ) -> Block:
        """Returns a block from the cache or from another rank, or else measures and shares it."""
        rows, posted_as = len(blocks.rows_from(start)), f"sizes/{blocks.name}/{start}"
        can_cache = self._can_cache(self._sources[blocks.name])
        if (
            can_cache
            and (data := self._cached(name))
            and blocks.is_current(start, block := Block.decode(data))
        ):
            task.advance(rows)
            return block
        if data := task.board.get(posted_as) or b"":
            task.advance(rows)
        else:
            data = measure()
            if self._world_size > 1:
                task.board.post(posted_as, data)
        if can_cache:
            self._cache(name, data)
        return Block.decode(data)

    def _end_of_rank(
        self,
        task: CountTask,
        rank: int,
        start: Position,
        sizes: Mapping[str, RowSizes],
        name: str,
        deadline: float,
    ) -> int:
        """Returns the step at which a rank runs out of samples. All ranks on a board get one answer."""
        board, posted_as = task.board, f"end/{rank}"
        # A rank's own count is the most reliable, since another machine may have older sizes in its cache.
        while rank != self._rank and board.get(f"counting/{rank}") and not board.get(f"stopped/{rank}"):
            if board.get(posted_as) or time.monotonic() > deadline:
                break
            stop_if_asked(_POLL_SECONDS)
        if posted := board.get(posted_as):
            return int(posted)
        can_cache = all(map(self._can_cache, self._sources.values()))
        if not (can_cache and (end := self._cached(name))):
            planner = Planner(self._recipe, self._sources, self._format, rank, self._world_size)
            count = partial(planner.count, start, sizes, task.advance)
            with closing(ForkedFunction(count, task, self._processes > 0)) as forked:
                end = b"%d" % forked()
            if can_cache:
                self._cache(name, end)
        return int(board.post(posted_as, end))

    def _name_of_sizes(self, index: int) -> str:
        settings = [
            {key: value for key, value in values.items() if key not in _KEYS_OF_THE_ORDER}
            for values in (self._key.run, self._key.sources[index])
        ]
        contents = self._contents[index]
        return f"sizes {digest(settings, contents, self._locations[index], self._environment):x}"

    def _can_cache(self, source: Source) -> bool:
        return self._drawn_rows >= _CACHED_FROM_ROWS and source.can_be_cached

    def _cached(self, name: str) -> bytes:
        self._used_names.add(name)
        cached = find_array(name, (), np.uint8)
        return b"" if cached is None else cached.tobytes()

    def _cache(self, name: str, data: bytes) -> None:
        store_array(name, (), np.frombuffer(data, np.uint8))


def _names_locations(value: object) -> bool:
    entries = value if isinstance(value, list | tuple) else [value]
    return all(
        isinstance(entry.get("path") if isinstance(entry, dict) else entry, str | Path) for entry in entries
    )
