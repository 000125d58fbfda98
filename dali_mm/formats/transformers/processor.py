"""Loads a model's own processor, from which families take their settings and their token layouts."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from jinja2 import TemplateError

from dali_mm.errors import Error, RecipeError
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.text.row_text import spellings_pattern
from dali_mm.util.versions import has_transformers


class Processor:
    """A model's processor, with the recipe's ``format.image_processor`` applied to it."""

    def __init__(self, files: ModelFiles, family: str, options: Any) -> None:
        """Loads the processor without running any of the model's code. ``options`` are the format's keys."""
        if not files.location:
            raise RecipeError(
                f"format.family: {family} takes its settings from the model's processor, so name the model "
                "as tokenizer or as format.processor"
            )
        from transformers import AutoProcessor

        # Only the image processors that use torchvision can lend their resizes.
        fast = {"use_fast": True} if find_spec("torchvision") and not has_transformers("5.0") else {}
        try:
            self.hf: Any = AutoProcessor.from_pretrained(files.location, trust_remote_code=False, **fast)
        except Exception as error:  # The hub, the file system and each processor raise different types.
            raise RecipeError(f"format: cannot load the processor of {files.location}: {error}") from error
        if not hasattr(self.hf, "image_processor"):
            raise RecipeError(
                f"format: {files.location} has no processor for pictures that transformers knows; name a "
                "checkpoint that was converted for transformers, or set format.processor"
            )
        self._location, self._template_variables = files.location, options.chat_template_kwargs
        self._replaced = replaced = dict(options.image_processor)
        if replaced:
            saved = self.hf.image_processor
            self.hf.image_processor = saved.from_dict(saved.to_dict() | replaced)

    @property
    def image_settings(self) -> dict[str, Any]:
        """The settings with which the processor calls its image processor."""
        return {
            **self.hf.image_processor.to_dict(),
            **getattr(self.hf, "images_kwargs", {}),
            **self._replaced,
        }

    @property
    def image_arguments(self) -> dict[str, Any]:
        """The settings that the recipe replaces. A processor's defaults for a call beat its saved ones."""
        return dict(self._replaced)

    def video_arguments(self, metadata: list[Any]) -> dict[str, Any]:
        """Returns the settings for videos whose frames have been chosen already."""
        # Version 4 fails to make tensors of the metadata that it is asked for.
        returned = {"return_metadata": True} if has_transformers("5.0") else {}
        return {"video_metadata": metadata, "do_sample_frames": False, **returned}

    def media_markers(self) -> dict[str, str]:
        """Returns the control tokens that the chat template adds for an ``image`` and for a ``video``."""
        controls = spellings_pattern(
            [token.content for token in self.hf.tokenizer.added_tokens_decoder.values()]
        )

        def prompt(*kinds: str) -> str:
            content = [*({"type": kind} for kind in kinds), {"type": "text", "text": "?"}]
            messages = [{"role": "user", "content": content}]
            template = {"chat_template": self.chat_template, **self._template_variables}
            return str(self.hf.apply_chat_template(messages, tokenize=False, **template))

        markers, plain = {}, Counter(controls.findall(prompt()))
        for kind in ("image", "video") if self.video_processor else ("image",):
            with suppress(TemplateError):  # A template may refuse videos.
                text = prompt(kind)
                if added := Counter(controls.findall(text)) - plain:
                    markers[kind] = max(re.findall(f"(?:{'|'.join(map(re.escape, added))})+", text), key=len)
        return markers

    @property
    def video_processor(self) -> Any:
        """The processor of videos, or None if the model has none."""
        return getattr(self.hf, "video_processor", None)

    @property
    def chat_template(self) -> str:
        """The Jinja source of the processor's chat template, or else of its tokenizer's."""
        template = self.hf.chat_template or self.hf.tokenizer.chat_template
        if isinstance(template, Mapping):
            template = template.get("default")
        if not template:
            raise RecipeError(
                f"format: {self._location} has no chat template; name its instruction-tuned version as "
                "format.processor"
            )
        return str(template)

    @property
    def start_id(self) -> int | None:
        """The id of the start token, if the tokenizer puts it before every text."""
        start_id: int | None = self.hf.tokenizer.bos_token_id
        return start_id if self.hf.tokenizer.encode("")[:1] == [start_id] else None

    @property
    def padding_id(self) -> int:
        """The id of the padding token, or else of the end token."""
        ids = self.hf.tokenizer.pad_token_id, self.hf.tokenizer.eos_token_id
        return next((id_ for id_ in ids if id_ is not None), 0)

    def inputs(self, messages: list[dict[str, Any]], **image_settings: Any) -> Mapping[str, Any]:
        """Returns the model's inputs for one conversation, as the processor itself makes them."""
        arguments = self._replaced | image_settings
        for part in messages[0]["content"]:
            if "metadata" in part:
                arguments |= self.video_arguments([part.pop("metadata")])
        takes_section = "processor_kwargs" in inspect.signature(self.hf.apply_chat_template).parameters
        inputs: Mapping[str, Any] = self.hf.apply_chat_template(
            messages,
            chat_template=self.chat_template,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": arguments} if takes_section else arguments),
            **self._template_variables,
        )
        return {key: value for key, value in inputs.items() if key != "video_metadata"}


def saved_image_processor(files: ModelFiles) -> Any:
    """Returns the model's image processor alone, which loads much faster than the whole processor."""
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(files.location, trust_remote_code=False)
    except Exception as error:  # The hub, the file system and each processor raise different types.
        raise RecipeError(f"cannot load the image processor of {files.location}: {error}") from error


@contextmanager
def wrap_processor_errors(files: ModelFiles, family: str) -> Iterator[None]:
    """Turns the errors of a processor that does not behave like those of the family into ``RecipeError``."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise RecipeError(
            f"format: the processor of {files.location} does not work like that of the family {family}: "
            f"{type(error).__name__}: {error}"
        ) from error
