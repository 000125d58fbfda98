"""The kinds of source. A kind is one file, which owns its options, and one line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dali_mm.core.sample import Source
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.attributes.cub import Cub, CubOptions
from dali_mm.sources.attributes.vggface import FaceOptions, Faces
from dali_mm.sources.conversations import ConversationOptions, Conversations
from dali_mm.sources.joined import Grouping, all_folders, all_together, each_alone, files_of_a_folder
from dali_mm.sources.markup import Markup, MarkupOptions
from dali_mm.sources.paths import Paths
from dali_mm.sources.scene_qa import SceneQA, SceneQAOptions
from dali_mm.sources.scenes.listed import ListedScenes
from dali_mm.sources.scenes.source import SceneOptions, Scenes
from dali_mm.sources.tokens.dummy import Dummy, DummyOptions
from dali_mm.sources.tokens.rows import TokenOptions, TokenRows
from dali_mm.sources.tokens.unpaired import Unpaired, UnpairedOptions

Content = Literal["conversations", "markup", "scene_qa", "scenes", "tokens"]


@dataclass(frozen=True, slots=True)
class Kind:
    options: type[SourceOptions]
    open: Callable[[Any, Paths], Source]
    content: Content
    """The built-in kind whose samples it gives, which is what a format takes or refuses."""
    grouping: Grouping = each_alone
    """Which of the paths that a pattern or a list names can be opened as one."""
    of_registered_rows: tuple[Any, Callable[..., Source]] | None = None
    """The options and the source that read a user's own rows in this kind's form, for ``register_source``."""


KINDS = {
    "conversations": Kind(
        ConversationOptions,
        Conversations,
        "conversations",
        files_of_a_folder,
        (ConversationOptions, Conversations),
    ),
    "scene_qa": Kind(SceneQAOptions, SceneQA, "scene_qa", files_of_a_folder, (SceneQAOptions, SceneQA)),
    "scenes": Kind(SceneOptions, Scenes, "scenes", all_folders, (SceneQAOptions, ListedScenes)),
    "markup": Kind(MarkupOptions, Markup, "markup", files_of_a_folder, (MarkupOptions, Markup)),
    "tokens": Kind(TokenOptions, TokenRows, "tokens", files_of_a_folder, (TokenOptions, TokenRows)),
    "unpaired": Kind(UnpairedOptions, Unpaired.open, "tokens", all_together),
    "dummy": Kind(DummyOptions, Dummy, "tokens"),
    "cub": Kind(CubOptions, Cub, "tokens"),
    "vggface": Kind(FaceOptions, Faces, "tokens"),
}


def named_kinds() -> list[str]:
    """Without those that a drop-in module adds for its own use, whose names hold a space."""
    return [kind for kind in KINDS if " " not in kind]
