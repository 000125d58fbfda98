"""Runs the Jinja chat template of a tokenizer of transformers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dali_mm.core.tokenizer import Messages, Tools
from dali_mm.errors import DataError

_ATTRIBUTES_OF_DICTS = frozenset(dir(dict))


class JinjaTemplate:
    """A ``Template`` with that source, or else with the tokenizer's own. It can read ``variables``."""

    def __init__(self, tokenizer: Any, source: str | None, variables: Mapping[str, Any]) -> None:
        self._apply = partial(
            tokenizer.apply_chat_template, tokenize=False, chat_template=source, **variables
        )
        self._source = partial(tokenizer.get_chat_template, source)
        self.source = str(source or tokenizer.chat_template)
        self._variables = {**tokenizer.special_tokens_map, **variables}
        self._variables |= {"tools": None, "documents": None, "add_generation_prompt": False}
        self._compiled: Any = None

    def __call__(self, messages: Messages, opens_answer: bool, tools: Tools = (), /) -> str:
        """Returns the messages as text, exactly as ``apply_chat_template`` does."""
        try:
            return str(self._apply(messages, tools=list(tools) or None, add_generation_prompt=opens_answer))
        except Exception as error:  # A template may raise anything, and does so to refuse a conversation.
            raise DataError(f"the chat template refuses the conversation: {error!s:.300}") from error

    def writes(self, messages: Messages, text: str) -> bool:
        """Returns whether the output for plain messages is ``text``.

        It leaves out the checks and copies of ``apply_chat_template``, which take longer than the template.
        """
        if self._compiled is None:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            environment = _compile_jinja_template(self._source()).environment.overlay()
            environment.getattr = partial(_key_or_attribute, environment.getattr, environment.undefined)
            compiled = environment.from_string(self._source())
            self._variables = {**compiled.globals, **self._variables}
            compiled.globals = {}  # Each new context would walk through them again.
            self._compiled = compiled
        try:
            context = self._compiled.new_context({**self._variables, "messages": messages}, shared=True)
            return "".join(self._compiled.root_render_func(context)) == text
        except Exception:  # noqa: BLE001 - calling the template itself then gives the cause
            return False


def _key_or_attribute(usual: Callable[..., Any], undefined: Callable[..., Any], value: Any, name: str) -> Any:
    """Evaluates ``message.role`` as Jinja does, without the exceptions that it raises on the way."""
    if type(value) is dict and name not in _ATTRIBUTES_OF_DICTS:
        return value[name] if name in value else undefined(obj=value, name=name)
    return usual(value, name)
