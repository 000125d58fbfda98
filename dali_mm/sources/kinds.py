"""The kinds of source. A kind is one file, which owns its options, and one line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dali_mm.core.recipe import SourceOptions
from dali_mm.core.sample import Source
from dali_mm.sources.conversations import ConversationOptions, Conversations
from dali_mm.sources.paths import Paths
from dali_mm.sources.scene_qa import SceneQA, SceneQAOptions
from dali_mm.sources.scenes.source import SceneOptions, Scenes

Content = Literal["conversations", "scene_qa", "scenes"]


@dataclass(frozen=True, slots=True)
class Kind:
    options: type[SourceOptions]
    open: Callable[[Any, Paths], Source]
    content: Content
    """The built-in kind whose samples it gives, which is what a format takes or refuses."""


KINDS = {
    "conversations": Kind(ConversationOptions, Conversations, "conversations"),
    "scene_qa": Kind(SceneQAOptions, SceneQA, "scene_qa"),
    "scenes": Kind(SceneOptions, Scenes, "scenes"),
}
