"""Finds where an answer starts in a chat template's output, and which token should end it."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import takewhile
from operator import eq

from dali_mm.core.sample import ToolCall, Turn
from dali_mm.core.tokenizer import Messages, Template, Tokenizer, Tools
from dali_mm.errors import DataError, Reason
from dali_mm.text.messages import MessageWriter

_PROBE = "probe"
_QUESTION, _ANSWER = Turn("user", ("?",)), Turn("assistant", (_PROBE,))
_CALL = Turn("assistant", (), tool_calls=(ToolCall(_PROBE, {}),))
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the number of leading characters or ids that are equal in both sequences."""
    if first[: len(second)] == second:
        return len(second)
    return sum(takewhile(bool, map(eq, first, second)))


class AnswerFinder:
    """Knows how one chat template opens and closes the assistant's turns.

    Args:
        template: The chat template.
        writer: The writer of the template's messages.
        controls: A pattern that matches the spellings of control tokens.
        tokenizer: The tokenizer, whose end token is the last resort for ending an answer.
    """

    def __init__(
        self, template: Template, writer: MessageWriter, controls: re.Pattern[str], tokenizer: Tokenizer
    ) -> None:
        self._template, self._writer, self._controls = template, writer, controls
        end_id = tokenizer.standard_ids.end
        self._end_token = next((token for token, id_ in tokenizer.specials.items() if id_ == end_id), "")
        self._token_between = cache(self._find_token_between)

    @cached_property
    def are_closed(self) -> bool:
        """Whether the template writes anything after an answer. Those of LLaVA-1.5 and GLM-4V do not."""
        return not self._text(_QUESTION, _ANSWER).rstrip().endswith(_PROBE)

    def stop_token(self, answer: Turn) -> str:
        """Returns the spelling of the control token that should follow an answer that is not closed."""
        return self._token_between(is_call=bool(answer.tool_calls)) or self._end_token

    def start(self, earlier: Messages, tools: Tools, text: str) -> int:
        """Returns the offset at which the model starts to write the answer that ``text`` ends with.

        ``text`` is the template's output for the ``earlier`` messages and the answer.
        """
        if earlier:
            prompt = self._template(earlier, True, tools)
        else:  # Templates refuse an empty conversation.
            prompt = self._template(self._writer.messages([_ANSWER]), False, tools).rpartition(_PROBE)[0]
        if text.startswith(prompt):
            return len(prompt)
        if earlier and not text.startswith(self._template(earlier, False, tools).rstrip()):
            cause = "the chat template rewrites earlier turns when an answer follows, so it cannot be found"
            raise DataError(cause, Reason.UNSUPPORTED)
        # The generation prompt opens an answer in another way than a finished turn does. For example, it
        # closes an empty think block that this answer fills. The answer starts where the two part ways.
        shared = text[: common_prefix_length(prompt, text)]
        if prompt[len(shared) :].isspace():
            return len(text) - len(text[len(shared) :].lstrip())
        return len(_UNFINISHED_TAG.sub("", shared))

    def _find_token_between(self, is_call: bool) -> str | None:
        """Returns the control token that opens the turn after an answer or a call, if there is one."""
        if is_call:
            call = self._text(_QUESTION, _CALL).rstrip()
            following = self._text(_QUESTION, _CALL, Turn("tool", ("!",))).removeprefix(call)
        else:
            following = self._text(_QUESTION, _ANSWER, _QUESTION).partition(_PROBE)[2]
        token = self._controls.match(following.lstrip())
        return token[0] if token else None

    def _text(self, *turns: Turn) -> str:
        return self._template(self._writer.messages(turns), False)
