"""The table of the kinds of source. Each kind has a module that defines its options, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dali_mm.core.sample import Source
from dali_mm.recipe.sources import Content, SourceEntry, SourceOptions
from dali_mm.sources.conversations.source import ConversationOptions, Conversations
from dali_mm.sources.markup.source import Markup, MarkupOptions
from dali_mm.sources.scene_qa.source import SceneQA, SceneQAOptions
from dali_mm.sources.scenes.listed import ListedSceneOptions, ListedScenes
from dali_mm.sources.scenes.single_views import open_scenes
from dali_mm.sources.scenes.source import SceneOptions
from dali_mm.sources.selection.joined import (
    Grouping,
    all_folders,
    all_together,
    each_alone,
    files_of_a_folder,
)
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.tokens.cub import Cub, CubOptions
from dali_mm.sources.tokens.dummy import Dummy, DummyOptions
from dali_mm.sources.tokens.rows import TokenOptions, TokenRows
from dali_mm.sources.tokens.unpaired import Unpaired, UnpairedOptions
from dali_mm.sources.tokens.vggface import FaceOptions, Faces


@dataclass(frozen=True, slots=True)
class Kind:
    """Describes how to validate and open the sources of one kind."""

    options: type[SourceOptions]
    open: Callable[[Any, Paths], Source]
    content: Content
    """The built-in kind whose samples this kind produces. A format accepts or refuses a source by this."""
    grouping: Grouping = each_alone
    """Decides which of the paths in a pattern or a list are opened together."""
    of_registered_rows: tuple[Any, Callable[..., Source]] | None = None
    """The options class and the source class with which ``register_source`` reads a user's own rows in this
    kind's form."""


KINDS = {
    "conversations": Kind(
        ConversationOptions,
        Conversations,
        "conversations",
        files_of_a_folder,
        (ConversationOptions, Conversations),
    ),
    "scene_qa": Kind(SceneQAOptions, SceneQA, "scene_qa", files_of_a_folder, (SceneQAOptions, SceneQA)),
    "scenes": Kind(SceneOptions, open_scenes, "scenes", all_folders, (ListedSceneOptions, ListedScenes)),
    "markup": Kind(MarkupOptions, Markup, "markup", files_of_a_folder, (MarkupOptions, Markup)),
    "tokens": Kind(TokenOptions, TokenRows, "tokens", files_of_a_folder, (TokenOptions, TokenRows)),
    "unpaired": Kind(UnpairedOptions, Unpaired.open, "tokens", all_together),
    "dummy": Kind(DummyOptions, Dummy, "tokens"),
    "cub": Kind(CubOptions, Cub, "tokens"),
    "vggface": Kind(FaceOptions, Faces, "tokens"),
}
"""Every kind by its name in recipes. ``register_source`` adds to this table."""
BUILT_IN_KINDS = frozenset(KINDS)


class EntryOfItsOwnKind(SourceEntry):
    """The base class of the sources that a drop-in builds, whose kinds no recipe can name."""

    def own_kind(self) -> Kind:
        """Returns how the source is validated and opened."""
        raise NotImplementedError


def kind_of_entry(entry: SourceEntry) -> Kind | None:
    """Returns the kind of a recipe's source, or None if it is unknown."""
    return entry.own_kind() if isinstance(entry, EntryOfItsOwnKind) else KINDS.get(entry.kind)
