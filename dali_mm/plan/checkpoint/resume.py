"""Finds the position from which a rank goes on, given saved states and the run that is to continue them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from dali_mm.core.position import History, OpenEnd, Position
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.plan.checkpoint.key import ResumeKey, Values, listed
from dali_mm.plan.checkpoint.probes import Probe
from dali_mm.plan.checkpoint.reshard import after_growth, at_start_of_pass, reshard, without_window
from dali_mm.plan.checkpoint.state import SavedState, States
from dali_mm.plan.mixture import source_weights
from dali_mm.plan.order import share_length
from dali_mm.recipe.resolved import ResolvedRecipe

_ORDER_KEYS = ("seed", "shuffle")
"""The keys that fix the order of all rows. A position means nothing once one of them has changed."""
_MIX_KEYS = ("epochs", "weight", "weigh_by", "mandatory", "repeat", "rows", "data")
_DATA_KEYS = ("rows", "data")


def saved_states(states: States) -> list[SavedState]:
    """Parses one state or a list of them, and returns them in the order of their ranks."""
    unchecked = states if isinstance(states, list | tuple) else [states]
    saved = sorted(map(SavedState.read, unchecked), key=lambda state: state.rank)
    saved = [state for state, _ in groupby(saved)]  # The processes that share a model have equal states.
    if not saved:
        raise RecipeError("state: the list is empty, so it was saved by no rank")
    return saved


def saved_names(
    saved: Sequence[Values], current: Sequence[Values], sources: Mapping[str, Source]
) -> dict[str, str]:
    """Returns the saved name of each current source that the saved run had, in the saved order.

    A source is recognised by its data, even under another name. Failing that, it is recognised by its name,
    or else by beginning with the saved data.
    """
    names: dict[int, str] = {}
    for keys in (("name", "rows", "data"), ("rows", "data"), ("name",)):
        matched, unmatched = set(names.values()), defaultdict(list)
        for new in reversed(current):
            if new["name"] not in matched:
                unmatched[tuple(new[key] for key in keys)].append(new["name"])
        for index, old in enumerate(saved):
            # Rows without a fingerprint are known only by their number, which must not outrank a name.
            is_comparable = index not in names and ("name" in keys or old["data"])
            if is_comparable and (candidates := unmatched[tuple(old[key] for key in keys)]):
                names[index] = candidates.pop()
    for index, old in enumerate(saved):
        if index not in names:
            others = (name for name in sources if name not in names.values())
            if name := next((name for name in others if _has_grown(sources[name], old)), None):
                names[index] = name
    return {names[index]: saved[index]["name"] for index in sorted(names)}


class Resumption:
    """The way from saved states to the positions of a run's ranks.

    Args:
        saved: The saved states, in the order of their ranks.
        recipe: The recipe of the run. Its sources already have their saved names.
        sources: The recipe's sources, by name.
        key: The resume key of the run.
        world_size: The run's number of ranks.
        probe_of: Returns the probe of a source, given its name.
        strict: Whether a changed recipe or changed data is refused.
    """

    def __init__(
        self,
        saved: Sequence[SavedState],
        recipe: ResolvedRecipe,
        sources: Mapping[str, Source],
        key: ResumeKey,
        world_size: int,
        probe_of: Callable[[str], Probe],
        strict: bool,
    ) -> None:
        self._saved, self._recipe, self._sources, self._world_size = saved, recipe, sources, world_size
        first = saved[0]
        if any((state.run, state.sources) != (first.run, first.sources) for state in saved):
            raise RecipeError("state: the states in the list were saved with different recipes or data")
        if len({state.first_epoch for state in saved}) > 1:
            raise RecipeError("state: the states in the list were saved in different loops over the loader")
        old_indexes = {source["name"]: index for index, source in enumerate(first.sources)}
        self._old_indexes = [old_indexes.get(name) for name in sources]
        old_sources = [None if index is None else first.sources[index] for index in self._old_indexes]
        differences = key.differences(first.run, old_sources)
        added = [name for name in sources if name not in old_indexes]
        removed = [name for name in old_indexes if name not in sources]
        new_order = [difference for difference in differences if difference.key in _ORDER_KEYS]
        saved_probes = first.probes_by_name
        probes = {
            name: (saved_probes[name], probe_of(name))
            for (name, source), old in zip(sources.items(), old_sources, strict=True)
            if name in saved_probes
            and old
            and (old["rows"], old["data"]) == (len(source), source.fingerprint)
        }
        edited = [name for name, (old, new) in probes.items() if old.has_other_contents(new)]
        resized = [
            name for name, (old, new) in probes.items() if name not in edited and old.has_other_sizes(new)
        ]
        new_sizes = [f"the pictures of source {name!r} have other sizes" for name in resized]
        if strict and (differences or added or removed or edited or resized):
            edits = [f"the rows of source {name!r} were edited or reordered" for name in edited]
            message = listed([*key.differences(first.run, first.sources), *edits, *new_sizes])
            if not new_order:
                message += ". To keep each source's position anyway, load it with strict=False"
            raise RecipeError(f"state: saved with another recipe or other data: {message}")
        if new_order:
            raise RecipeError(f"state: {listed(new_order)}, so the rows have another order than was saved")

        self._grown: set[int] = set()
        self._replaced: set[int] = set()
        self.changes = [str(difference) for difference in differences if difference.key not in _DATA_KEYS]
        """A sentence for each way in which the run differs from the saved one."""
        self.changes += [f"source {name!r} is new, and starts at its first row" for name in added]
        self.changes += [f"source {name!r} is gone, and its position is dropped" for name in removed]
        for index, (old, (name, source)) in enumerate(zip(old_sources, sources.items(), strict=True)):
            if old and (name in edited or (old["rows"], old["data"]) != (len(source), source.fingerprint)):
                self._note_changed_data(index, name, source, old, name in edited)
        self.changes += new_sizes
        self._has_outdated_end = first.has_outdated_end
        if self._has_outdated_end:
            self.changes.append("an earlier version counted its batches, so they are counted again")
        self._mix_has_changed = bool(added or removed or edited) or any(
            difference.key in _MIX_KEYS for difference in differences
        )
        self._plan_has_changed = (
            self._mix_has_changed
            or bool(resized)
            or any(not difference.key.startswith("outputs.") for difference in differences)
        )

    @property
    def has_all_ranks(self) -> bool:
        """Whether there is exactly one state of every rank of the saved run."""
        ranks = [(state.rank, state.world_size) for state in self._saved]
        return ranks == [(rank, len(ranks)) for rank in range(len(ranks))]

    @property
    def has_changed_data(self) -> bool:
        """Whether the rows of a source have changed, so that all ranks must agree on the current pass."""
        return bool(self._grown or self._replaced)

    def needs_all_ranks(self, rank: int) -> bool:
        """Returns whether the rank's position depends on the states of other ranks."""
        return self.has_changed_data or self._own_state(rank) is None

    def needs_count(self, rank: int) -> bool:
        """Returns whether the run is finite, and may end at another step than the saved one."""
        may_move = self._plan_has_changed or self._has_outdated_end or self.needs_all_ranks(rank)
        return self._recipe.epochs is not None and may_move

    def position(self, rank: int) -> Position:
        """Returns the position from which that rank goes on."""
        own_state = self._own_state(rank)
        if own_state and not self.needs_all_ranks(rank):
            position = self._renumbered(own_state)
        else:
            position = self._from_all_ranks(rank)
        if self._mix_has_changed:
            position = self._with_new_mix(position, rank)
        return (
            replace(position, end=OpenEnd.AS_FROM_THE_START, bags=()) if self._plan_has_changed else position
        )

    def refuse_missing_ranks(self, rank: int) -> None:
        """Raises ``RecipeError`` unless there is a state of every rank of the saved run."""
        if self.has_all_ranks:
            return
        if self._own_state(rank):
            raise RecipeError(
                f"state: {listed(self.changes)}. Without a process group, that needs a list with one state "
                "of every rank"
            )
        saved_by = ", ".join(f"rank {state.rank} of {state.world_size}" for state in self._saved[:4])
        if len(self._saved) > 4:
            saved_by += " and more"
        raise RecipeError(
            f"state: saved by {saved_by}, but this is rank {rank} of {self._world_size}; "
            "load this rank's own state, or a list with one state of every rank"
        )

    def _note_changed_data(self, index: int, name: str, source: Source, old: Values, is_edited: bool) -> None:
        if not is_edited and _has_grown(source, old):
            if added := len(source) - old["rows"]:
                self._grown.add(index)
            self.changes.append(
                f"source {name!r} has {added:,} more rows at its end, which join the current pass over it"
            )
        elif (
            _held_out(old["data"])
            and old.get("holdout") == getattr(self._recipe.sources[index], "holdout", None)
            and (is_edited or _held_out(old["data"]) != _held_out(source.fingerprint))
        ):
            raise RecipeError(
                f"state: source {name!r} has changed so that other rows would be held out, and the run would "
                "be validated on rows that it has trained on; restore its data, and add new data as another "
                "source"
            )
        else:
            self._replaced.add(index)
            self.changes.append(
                f"source {name!r} has other data ({old['rows']:,} rows before, {len(source):,} now), so the "
                "current pass over it starts again"
            )

    def _own_state(self, rank: int) -> SavedState | None:
        place = (rank, self._world_size)
        return next((state for state in self._saved if (state.rank, state.world_size) == place), None)

    def _renumbered(self, state: SavedState) -> Position:
        """Returns a state's position with the sources of this run. A new source is at its start."""
        position = without_window(state.position) if self._plan_has_changed else state.position
        new_indexes = {old: new for new, old in enumerate(self._old_indexes) if old is not None}
        histories = [History() if old is None else position.history(old) for old in self._old_indexes]
        return replace(
            position,
            cursors=tuple((0, 0) if old is None else position.cursors[old] for old in self._old_indexes),
            waiting=tuple(
                (new_indexes[source], *rest) for source, *rest in position.waiting if source in new_indexes
            ),
            backlog=tuple(
                span._replace(source=new_indexes[span.source])
                for span in position.backlog
                if span.source in new_indexes
            ),
            histories=tuple(histories) if position.histories else (),
        )

    def _from_all_ranks(self, rank: int) -> Position:
        self.refuse_missing_ranks(rank)
        old_positions = [self._renumbered(state) for state in self._saved]
        rows = [len(source) for source in self._sources.values()]
        old_rows = [
            count if old is None else self._saved[0].sources[old]["rows"]
            for old, count in zip(self._old_indexes, rows, strict=True)
        ]
        position = reshard(old_positions, old_rows, rank, self._world_size)
        for source in sorted(self._grown | self._replaced):
            move = after_growth if source in self._grown else at_start_of_pass
            position = move(
                position, old_positions, source, old_rows[source], rows[source], rank, self._world_size
            )
        return position

    def _with_new_mix(self, position: Position, rank: int) -> Position:
        """Restarts the clock that interleaves the sources, so that none has to catch up with the others."""
        recipe = self._recipe
        if recipe.epochs is None:
            weights = source_weights(recipe, self._sources)
            samples_per_weight = sum(admitted for _, admitted in position.cursors) / sum(weights)
            cursors = [
                (drawn, round(samples_per_weight * weight))
                for (drawn, _), weight in zip(position.cursors, weights, strict=True)
            ]
            return replace(position, cursors=tuple(cursors), credits=())
        histories = []
        for index, (source, options) in enumerate(zip(self._sources.values(), recipe.sources, strict=True)):
            length = share_length(len(source) * options.repeat * recipe.epochs, rank, self._world_size)
            rows_left = max(0, length - position.cursors[index][0])
            rows_left += sum(span.length for span in position.backlog if span.source == index)
            histories.append(position.history(index)._replace(mixed_share=rows_left / max(1, length)))
        return replace(position, histories=tuple(histories))


def _has_grown(source: Source, old: Values) -> bool:
    """Returns whether the source is the saved one with rows appended, all of which may be held out."""
    return bool(old["data"]) and old["data"] in source.earlier_fingerprints(old["rows"])


def _held_out(fingerprint: str) -> str:
    return fingerprint.partition(" without ")[2].partition(" ")[0]
