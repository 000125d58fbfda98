"""Lays out some rows of the sources that ``dali-mm init`` proposes, to find what training would report."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dali_mm.core.notice import MIXED_SPLITS
from dali_mm.core.sample import SampleId
from dali_mm.core.step import Item
from dali_mm.errors import DataError, Error
from dali_mm.inspection.opening import opened
from dali_mm.inspection.proposal import Proposal
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.notices import Notices
from dali_mm.runtime.schedule import Schedule

_MAX_ROWS, _MAX_SCENES = 200, 8


def opened_proposal(proposal: Proposal, settings: Mapping[str, Any]) -> Schedule:
    """Opens a recipe of the proposal's source and format, and the given further keys."""
    return opened(Recipe.load({"sources": [proposal.source], "format": proposal.format, **settings}))


def sampled_items(schedule: Schedule) -> Iterator[Item]:
    """Yields the usable ones among some evenly spaced rows of the schedule's only source."""
    ((name, source),) = schedule.sources.items()
    count = min(len(source), _MAX_SCENES if source.holds_scenes else _MAX_ROWS)
    for index in np.linspace(0, len(source) - 1, count).astype(int).tolist():
        row = source.row_at(index)
        try:
            yield schedule.planner.items.build(source.sample(row), SampleId(name, 0, row)).item
        except DataError:
            continue


def add_notices(proposals: list[Proposal], settings: Mapping[str, Any]) -> None:
    """Adds to the doubts of each proposal the notices of its source and of some of its rows."""
    for proposal in proposals:
        if not proposal.is_ready:
            continue
        notices, own_settings = Notices(), settings if proposal.format == proposals[0].format else {}
        try:
            schedule = opened_proposal(proposal, own_settings)
            sources = schedule.sources.values()
            if any(notice.topic == MIXED_SPLITS for source in sources for notice in source.notices):
                proposal.source["split"] = "train"
                proposal.comments["split"] = "The data has other splits too."
                schedule = opened_proposal(proposal, own_settings)
            items = list(sampled_items(schedule))
        except Error as error:
            proposal.doubts.append(str(error))
            proposal.is_ready = False
            continue
        for source in schedule.sources.values():
            notices.add("", None, source.notices)
        for item in items:
            notices.add("", item.id.row, item.notices)
        proposal.doubts += [notice["message"] for notice in notices.summary()]
