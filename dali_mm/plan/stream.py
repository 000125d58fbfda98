"""One rank's walk through one source."""

from dali_mm.core.recipe import Recipe, SourceOptions
from dali_mm.core.sample import SampleId, Source
from dali_mm.plan.bad_run import BadRun
from dali_mm.plan.order import Order, share_length, share_place

MAX_BAD_ROWS = 5000


class Stream:
    def __init__(
        self, name: str, source: Source, options: SourceOptions, recipe: Recipe, rank: int, world_size: int
    ) -> None:
        self.name, self.source = name, source
        self.position = 0
        """Rows drawn, good or bad."""
        self.admitted = 0
        self.bad_run = BadRun(len(source), MAX_BAD_ROWS, recipe)
        self._options, self._rank, self._world_size = options, rank, world_size
        self._order = Order(source.blocks, (recipe.seed, "order", name))
        self._length: int | None = None
        if recipe.epochs is not None:
            self._length = share_length(len(source) * options.repeat * recipe.epochs, rank, world_size)

    @property
    def has_ended(self) -> bool:
        return self._length is not None and self.position >= self._length

    @property
    def due(self) -> float:
        """When its next row is due, on a clock that all sources share. The earliest is drawn next."""
        if self._length is None:
            return (self.admitted + 0.5) / self._options.weight
        return (self.position + 0.5) / self._length

    def id_at(self, position: int) -> SampleId:
        pass_, place = share_place(position, len(self.source), self._rank, self._world_size)
        epoch, copy = divmod(pass_, self._options.repeat)
        return SampleId(self.name, epoch, self._order.row(pass_, place), copy)
