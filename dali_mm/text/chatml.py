"""The ChatML wrapping of turns, as Qwen's models read it."""

from functools import cache

from dali_mm.core.tokenizer import Messages, Tokenizer

DEFAULT_SYSTEM = "You are a helpful assistant."


def chatml_template(messages: Messages, opens_answer: bool) -> str:
    """For tokenizers without a template of their own. Each content must be a string."""
    if not messages or messages[0]["role"] != "system":
        messages = [{"role": "system", "content": DEFAULT_SYSTEM}, *messages]
    return bare_chatml(messages, opens_answer)


def bare_chatml(messages: Messages, opens_answer: bool) -> str:
    """The same, without a system turn of its own."""
    turns = (f"<|im_start|>{message['role']}\n" + message["content"] + "<|im_end|>\n" for message in messages)
    return "".join(turns) + "<|im_start|>assistant\n" * opens_answer


class ChatML:
    """Ids of the template's pieces. They equal those of the template's string, tokenised whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._fixed = cache(tokenizer.encode)

    def system(self, text: str | None) -> tuple[int, ...]:
        """The system turn, not yet closed."""
        encode = self._fixed if text is None else self._tokenizer.encode
        content = DEFAULT_SYSTEM if text is None else text
        return (self._tokenizer.controls.turn_start, *encode(f"system\n{content}"))

    def next_turn(self, role: str, *, close: bool) -> tuple[int, ...]:
        """What leads from one turn to the next, closing the first if its own tokens did not.

        The assistant's line break is left to its answer, whose first token is never a label.
        """
        controls = self._tokenizer.controls
        header = self._fixed(role if role == "assistant" else f"{role}\n")
        return (*[controls.turn_end] * close, *self._fixed("\n"), controls.turn_start, *header)
