"""Draws a batch's sequences: their token kinds and loss, positions, attention masks and decoded text."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.core.readback import SequenceReadback, TokenKind
from dali_mm.viz.drawing import chart, figure_image
from dali_mm.viz.masks import allowed_attention
from dali_mm.viz.panel import Group, Panel, Run, Tile, limit_groups
from dali_mm.viz.pixels import label, origin_of

_WIDTH = 1300
_MASK_SIDE = 500
_CLOSE_UP_TOKENS = 2500
_MAX_DECODED_TOKENS = 20_000
_COLOURS = {
    "text": "#9aa3ad",
    "picture": "#37b24d",
    "video": "#ae3ec9",
    "view": "#1c7ed6",
    "padding": "#e9ecef",
}
_LOSS_COLOUR = "#e8590c"


def strip(batch: Batch, most: int = 8) -> Panel:
    """Returns a panel that shows each sequence's token kinds, sample boundaries and tokens with loss.

    At most ``most`` sequences are shown.
    """
    return _panel(batch, most, "Packed sequence", "Black lines separate the samples.", _strip)


def rope(batch: Batch, most: int = 2) -> Panel:
    """Returns a panel that plots each token's RoPE position on each axis, for at most ``most`` sequences."""
    note = (
        "Positions restart in each sample. Text advances all axes together, "
        "while the token grid of an image or video advances each axis separately."
    )
    return _panel(batch, most, "RoPE positions", note, _positions)


def attention(batch: Batch, most: int = 2) -> Panel:
    """Returns a panel that shows which tokens may attend to which, for at most ``most`` sequences."""
    note = "A query may attend to the keys that are dark in its row. No dark block should span two samples."
    return _panel(batch, most, "Attention mask", note, _masks)


def text(batch: Batch, most: int = 64) -> Panel:
    """Returns a panel with the decoded token IDs of at most ``most`` samples.

    Control tokens and tokens that count towards the loss are highlighted.
    """
    origin, groups = origin_of(batch), []
    for index, sequence in enumerate(_sequences_of(batch)):
        labels = [label(item.id) for item in origin.step.sequences[index]]
        spans = [
            span for span in _spans(sequence.samples) if (sequence.kinds[span] != TokenKind.PADDING).any()
        ]
        if len(labels) != len(spans):  # A stored row may hold several documents.
            labels = [f"sequence {index} of the batch, part {part}" for part in range(len(spans))]
        groups += [
            Group(name, runs=list(_runs(sequence, span, origin.format.tokenizer)))
            for name, span in zip(labels, spans, strict=True)
        ]
    note = (
        "Orange tokens count towards the loss. Control tokens are violet, "
        "while ordinary text that merely spells a control token is black."
    )
    return Panel("Decoded text", note, limit_groups(groups, most, len(groups)))


def _sequences_of(batch: Batch) -> list[SequenceReadback]:
    origin = origin_of(batch)
    return origin.format.read_sequences(batch, origin.step.sequences)


def _panel(
    batch: Batch, most: int, title: str, note: str, draw: Callable[[SequenceReadback], Iterator[Tile]]
) -> Panel:
    sequences = _sequences_of(batch)
    groups = []
    for index, sequence in enumerate(sequences[:most]):
        if tiles := list(draw(sequence)):
            groups.append(Group(f"sequence {index}" if len(sequences) > 1 else "", tiles))
    return Panel(title, note, limit_groups(groups, most, len(sequences)) if groups else [])


def _spans(*arrays: NDArray[Any]) -> list[slice]:
    """Returns the runs of consecutive indexes in which none of the arrays changes its value."""
    changes = np.flatnonzero(np.any([array[1:] != array[:-1] for array in arrays], axis=0)) + 1
    return [slice(*ends) for ends in pairwise([0, *changes.tolist(), len(arrays[0])]) if ends[1]]


def _strip(sequence: SequenceReadback) -> Iterator[Tile]:
    figure, axes = chart(_WIDTH, 130)
    # The bars have an outline, so that a run of one token stays visible among thousands.
    for kind in TokenKind:
        runs = [
            (span.start, span.stop - span.start)
            for span in _spans(sequence.kinds)
            if sequence.kinds[span.start] == kind
        ]
        zorder = 2 if kind == TokenKind.TEXT else 1
        axes.broken_barh(runs, (1, 2), color=_COLOURS[kind.name.lower()], linewidth=0.6, zorder=zorder)
    runs = [
        (span.start, span.stop - span.start) for span in _spans(sequence.loss) if sequence.loss[span.start]
    ]
    axes.broken_barh(runs, (0, 0.8), color=_LOSS_COLOUR, linewidth=0.6)
    axes.vlines([span.start for span in _spans(sequence.samples)], 0, 3.3, "black", linewidth=1, zorder=3)
    axes.set(xlim=(0, len(sequence.ids)), ylim=(0, 3.3), yticks=[0.4, 2], yticklabels=["loss", "tokens"])
    present = [TokenKind(kind).name.lower() for kind in np.unique(sequence.kinds)]
    handles = [
        *(Patch(color=_COLOURS[name], label=name) for name in present),
        Patch(color=_LOSS_COLOUR, label="loss"),
    ]
    figure.legend(handles=handles, loc="outside upper left", ncols=6, frameon=False, fontsize=9)
    yield Tile(
        f"{len(sequence.ids):,} tokens, {sequence.loss.sum():,} with loss",
        figure_image(figure),
        is_drawing=True,
    )


def _close_up(sequence: SequenceReadback) -> slice:
    """Returns the range of tokens around the first image or video, where the position axes diverge."""
    is_visual = np.isin(sequence.kinds, (TokenKind.PICTURE, TokenKind.VIDEO, TokenKind.VIEW))
    start = max(0, int(np.argmax(is_visual)) - _CLOSE_UP_TOKENS // 10)
    return slice(start, min(len(sequence.ids), start + _CLOSE_UP_TOKENS))


def _windows(sequence: SequenceReadback) -> dict[str, slice]:
    """Returns the token ranges to draw, by caption: the whole sequence, and a close-up if it is long."""
    whole = {"the whole sequence": slice(0, len(sequence.ids))}
    return (
        whole | {"a close-up of the first image": _close_up(sequence)}
        if len(sequence.ids) > 2 * _CLOSE_UP_TOKENS
        else whole
    )


def _positions(sequence: SequenceReadback) -> Iterator[Tile]:
    if not sequence.positions:
        return
    for caption, span in _windows(sequence).items():
        figure, axes = chart(_WIDTH, 220)
        lines = zip(
            sequence.positions.items(), ("#1d2530", "#e8590c", "#74c0fc"), (1.4, 1.2, 0.6), strict=False
        )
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
        yield Tile(caption, figure_image(figure), is_drawing=True)


def _masks(sequence: SequenceReadback) -> Iterator[Tile]:
    for caption, span in _windows(sequence).items():
        tokens = np.unique(np.linspace(span.start, span.stop - 1, _MASK_SIDE).astype(np.int64))
        figure, axes = chart(_MASK_SIDE + 60, _MASK_SIDE + 40)
        extent = (span.start, span.stop, span.stop, span.start)
        shades = ListedColormap(["#f4f6f8", "#1d2530"])
        axes.imshow(
            allowed_attention(sequence, tokens),
            shades,
            vmin=0,
            vmax=1,
            extent=extent,
            interpolation="nearest",
        )
        axes.set(xlabel="key", ylabel="query")
        yield Tile(caption, figure_image(figure), is_drawing=True)


def _runs(sequence: SequenceReadback, sample: slice, tokenizer: Any) -> Iterator[Run]:
    """Yields a sample's decoded text in styled runs. Visual and padding tokens are shown as a count."""
    ids, kinds, loss = sequence.ids[sample], sequence.kinds[sample], sequence.loss[sample]
    is_control = np.isin(ids, list(tokenizer.specials.values())) & (kinds == TokenKind.TEXT)
    is_outside_vocab = ((ids < 0) | (ids >= tokenizer.vocab_size)) & (kinds == TokenKind.TEXT)
    tokens_left = _MAX_DECODED_TOKENS
    for span in _spans(kinds, loss, is_control, is_outside_vocab):
        start, count = span.start, span.stop - span.start
        span_ids = ids[span][:tokens_left].tolist()
        styles: tuple[str, ...] = ("loss",) if loss[start] else ()
        if is_control[start]:
            styles += ("control",)
        if kinds[start] != TokenKind.TEXT:
            yield Run(f"[{count:,} {TokenKind(kinds[start]).name.lower()} tokens]", (*styles, "slots"))
            continue
        if is_outside_vocab[start]:
            yield Run(str(span_ids), (*styles, "slots"))
        else:
            yield Run(tokenizer.decode(span_ids), styles)
        tokens_left -= count
        if tokens_left <= 0:
            yield Run(f"[cut after {_MAX_DECODED_TOKENS:,} tokens]", ("slots",))
            return
