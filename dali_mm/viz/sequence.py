"""The packed sequence: its segments and loss, its positions, its attention and its text."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.core.readback import SequenceReadback, TokenKind
from dali_mm.viz.drawing import chart, drawn
from dali_mm.viz.masks import allowed_attention
from dali_mm.viz.panel import Group, Panel, Run, Tile, first
from dali_mm.viz.pixels import label, origin_of

_WIDTH = 1300
_MASK_SIDE = 500
_CLOSE_UP = 2500
_MOST_TOKENS = 20_000
_COLOURS = {
    "text": "#9aa3ad",
    "picture": "#37b24d",
    "video": "#ae3ec9",
    "view": "#1c7ed6",
    "padding": "#e9ecef",
}
_LOSS = "#e8590c"


def strip(batch: Batch, most: int = 8) -> Panel:
    """Each row's slots by kind, the borders of its samples, and the tokens that have loss."""
    return _panel(batch, most, "Packed sequence", "Black lines part the samples.", _strip)


def rope(batch: Batch, most: int = 2) -> Panel:
    """The position of each slot on each axis."""
    note = "They start again in each sample. Text advances all axes together; a grid, each by its own."
    return _panel(batch, most, "RoPE positions", note, _positions)


def attention(batch: Batch, most: int = 2) -> Panel:
    """Which slot may attend to which."""
    note = "A query may attend to the keys that are dark in its line. No block may reach into another sample."
    return _panel(batch, most, "Attention mask", note, _masks)


def text(batch: Batch, most: int = 64) -> Panel:
    """Each sample's ids, decoded."""
    origin, groups = origin_of(batch), []
    for number, row in enumerate(_sequences_of(batch)):
        labels = [label(item.id) for item in origin.step.sequences[number]]
        spans = [span for span in _spans(row.samples) if (row.kinds[span] != TokenKind.PADDING).any()]
        if len(labels) != len(spans):  # A stored row may hold several documents.
            labels = [f"row {number} of the batch, part {part}" for part in range(len(spans))]
        groups += [
            Group(name, runs=list(_runs(row, span, origin.format.tokenizer)))
            for name, span in zip(labels, spans, strict=True)
        ]
    note = "Orange tokens have loss. Violet ones are control tokens, and text that only spells one is black."
    return Panel("Decoded text", note, first(groups, most, len(groups)))


def _sequences_of(batch: Batch) -> list[SequenceReadback]:
    origin = origin_of(batch)
    return origin.format.read_sequences(batch, origin.step.sequences)


def _panel(
    batch: Batch, most: int, title: str, note: str, draw: Callable[[SequenceReadback], Iterator[Tile]]
) -> Panel:
    rows = _sequences_of(batch)
    groups = [
        Group(f"row {n}" * (len(rows) > 1), tiles)
        for n, row in enumerate(rows[:most])
        if (tiles := list(draw(row)))
    ]
    return Panel(title, note, first(groups, most, len(rows)) if groups else [])


def _spans(*keys: NDArray[Any]) -> list[slice]:
    """The runs in which none of these changes."""
    changes = np.flatnonzero(np.any([key[1:] != key[:-1] for key in keys], axis=0)) + 1
    return [slice(*ends) for ends in pairwise([0, *changes.tolist(), len(keys[0])]) if ends[1]]


def _strip(row: SequenceReadback) -> Iterator[Tile]:
    figure, axes = chart(_WIDTH, 130)
    for slot in TokenKind:  # With an outline, so that a run of one token stays visible among thousands.
        runs = [(s.start, s.stop - s.start) for s in _spans(row.kinds) if row.kinds[s.start] == slot]
        axes.broken_barh(
            runs, (1, 2), color=_COLOURS[slot.name.lower()], linewidth=0.6, zorder=2 - (slot > 0)
        )
    runs = [(span.start, span.stop - span.start) for span in _spans(row.loss) if row.loss[span.start]]
    axes.broken_barh(runs, (0, 0.8), color=_LOSS, linewidth=0.6)
    axes.vlines([span.start for span in _spans(row.samples)], 0, 3.3, "black", linewidth=1, zorder=3)
    axes.set(xlim=(0, len(row.ids)), ylim=(0, 3.3), yticks=[0.4, 2], yticklabels=["loss", "slots"])
    present = [TokenKind(slot).name.lower() for slot in np.unique(row.kinds)]
    handles = [
        *(Patch(color=_COLOURS[name], label=name) for name in present),
        Patch(color=_LOSS, label="loss"),
    ]
    figure.legend(handles=handles, loc="outside upper left", ncols=6, frameon=False, fontsize=9)
    yield Tile(f"{len(row.ids):,} slots, {row.loss.sum():,} with loss", drawn(figure), is_drawing=True)


def _close_up(row: SequenceReadback) -> slice:
    """Around the first grid, where the axes part."""
    start = max(
        0,
        int(np.argmax(np.isin(row.kinds, (TokenKind.PICTURE, TokenKind.VIDEO, TokenKind.VIEW))))
        - _CLOSE_UP // 10,
    )
    return slice(start, min(len(row.ids), start + _CLOSE_UP))


def _windows(row: SequenceReadback) -> dict[str, slice]:
    whole = {"the whole row": slice(0, len(row.ids))}
    return whole | {"its first grid": _close_up(row)} if len(row.ids) > 2 * _CLOSE_UP else whole


def _positions(row: SequenceReadback) -> Iterator[Tile]:
    for caption, span in _windows(row).items() if row.positions else ():
        figure, axes = chart(_WIDTH, 220)
        lines = zip(row.positions.items(), ("#1d2530", "#e8590c", "#74c0fc"), (1.4, 1.2, 0.6), strict=False)
        for order, ((name, values), colour, width) in enumerate(lines):
            axes.plot(
                range(span.start, span.stop),
                values[span],
                colour,
                linewidth=width,
                label=name,
                zorder=5 - order,
            )
        axes.set_xlim(span.start, span.stop)
        figure.legend(loc="outside upper left", ncols=3, frameon=False, fontsize=9)
        yield Tile(caption, drawn(figure), is_drawing=True)


def _masks(row: SequenceReadback) -> Iterator[Tile]:
    for caption, span in _windows(row).items():
        at = np.unique(np.linspace(span.start, span.stop - 1, _MASK_SIDE).astype(np.int64))
        figure, axes = chart(_MASK_SIDE + 60, _MASK_SIDE + 40)
        extent, shades = (
            (span.start, span.stop, span.stop, span.start),
            ListedColormap(["#f4f6f8", "#1d2530"]),
        )
        axes.imshow(
            allowed_attention(row, at), shades, vmin=0, vmax=1, extent=extent, interpolation="nearest"
        )
        axes.set(xlabel="key", ylabel="query")
        yield Tile(caption, drawn(figure), is_drawing=True)


def _runs(row: SequenceReadback, sample: slice, tokenizer: Any) -> Iterator[Run]:
    ids, slots, loss = row.ids[sample], row.kinds[sample], row.loss[sample]
    is_control = np.isin(ids, list(tokenizer.specials.values())) & (slots == TokenKind.TEXT)
    is_foreign, room = ((ids < 0) | (ids >= tokenizer.vocab_size)) & (slots == TokenKind.TEXT), _MOST_TOKENS
    for span in _spans(slots, loss, is_control, is_foreign):
        at, count, own = span.start, span.stop - span.start, ids[span][:room].tolist()
        styles = ("loss",) * bool(loss[at]) + ("control",) * bool(is_control[at])
        if slots[at] != TokenKind.TEXT:
            yield Run(f"[{count:,} {TokenKind(slots[at]).name.lower()} slots]", (*styles, "slots"))
            continue
        yield Run(str(own), (*styles, "slots")) if is_foreign[at] else Run(tokenizer.decode(own), styles)
        if (room := room - count) <= 0:
            yield Run(f"[cut after {_MOST_TOKENS:,} tokens]", ("slots",))
            return
