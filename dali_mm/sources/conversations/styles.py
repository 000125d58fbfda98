"""Finds the messages of a row, whether it lists them or has a question and an answer in separate keys."""

from collections.abc import Collection, Mapping
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError
from dali_mm.sources.conversations.choices import chosen_letter, take_choices, with_choices
from dali_mm.sources.conversations.content import TEXT_KEYS
from dali_mm.sources.conversations.listed_media import names_media
from dali_mm.sources.conversations.messages import REASONING_KEYS, speaker_of
from dali_mm.sources.rows.fields import field, text_of
from dali_mm.sources.rows.keys import is_empty, present, take

MESSAGE_KEYS = ("messages", "conversation", "conversations")
_QUESTION_KEYS = ("query", "prompt", "question", "problem", "instruction", "input")
_ANSWER_KEYS = (
    *("response", "output", "completion", "answer", "answers", "solution", "target", "targets"),
    *("answer_key", "answerKey", "ground_truth", "caption", "text", "content"),
)
_CAPTION_KEYS = ("caption", "captions", "text", "txt", "response")
_PAIR_KEYS = {"user": ("human", "user"), "assistant": ("assistant", "gpt", "bot")}


def is_conversation(row: Mapping[str, Any]) -> bool:
    """Returns whether a row's keys are those of a conversation in any style."""
    if row.keys() & {*MESSAGE_KEYS, "texts"} or (names_media(row) and row.keys() & set(_CAPTION_KEYS)):
        return True
    question_keys = row.keys() & set(_QUESTION_KEYS)
    # Files of settings often have an `input` too, so that key needs an answer beside it.
    return bool(question_keys - {"input"} or (question_keys and row.keys() & set(_ANSWER_KEYS)))


def take_messages(row: dict[str, Any], passed_through: Collection[str], notices: list[Notice]) -> list[Any]:
    """Removes the keys that hold the conversation from ``row``, and returns it as a list of messages."""
    listing_keys = [key for key in MESSAGE_KEYS if key in row and not is_empty(row[key])]
    if listing_keys:
        return _listed_messages(row, listing_keys[0])
    if any(key in row for key in _QUESTION_KEYS):
        messages, answer_keys = [*_history(row), *_question(row)], _ANSWER_KEYS
    elif "question_id" in row and "text" in row:  # LLaVA's files for evaluation have the question as `text`.
        messages, answer_keys = [_message("user", row.pop("text"))], _ANSWER_KEYS
    elif names_media(row) and any(key in row for key in _CAPTION_KEYS):
        return [_message("user", ""), *_answer(row, _CAPTION_KEYS, passed_through, notices)]
    elif any(key in row for key in MESSAGE_KEYS):
        raise DataError("the conversation has no answer, and no other turn")
    else:
        raise DataError(
            f"the row has no 'conversations'; its keys are {', '.join(map(str, row)):.200} "
            "(the source's `columns` key can map them to `messages`, or to `query` and `response`)"
        )
    choices = take_choices(row) if messages else {}
    answers = _answer(row, answer_keys, passed_through, notices)
    if choices:
        key = next((key for key in TEXT_KEYS if messages[-1].get(key) is not None), "content")
        messages[-1] = messages[-1] | {key: with_choices(messages[-1].get(key, ""), choices)}
        if len(answers) == 1 and "content" in answers[0]:
            answers = [answers[0] | {"content": chosen_letter(answers[0]["content"], choices)}]
    return [*messages, *answers]


def _listed_messages(row: dict[str, Any], key: str) -> list[Any]:
    messages, columns = [], row[key]
    if isinstance(columns, dict) and all(isinstance(column, list) for column in columns.values()):
        # A Sequence of dicts in `datasets` is stored as a dict of lists.
        if len({len(column) for column in columns.values()}) > 1:
            raise DataError(f"the lists in {key!r} differ in length")
        row[key] = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for entry in field(row, key, list):
        is_message = isinstance(entry, dict) and (entry.get("role") or entry.get("from"))
        messages += [entry] if is_message else _unpaired(entry)
    del row[key]
    for caption_key in ("text", "caption"):  # A tar's row has its caption both here and as its answer.
        caption = row.get(caption_key)
        if isinstance(caption, str) and messages[-1:] == [_message("assistant", caption)]:
            del row[caption_key]
    return messages


def _unpaired(entry: Any) -> list[Any]:
    """Returns the two messages of an entry such as ``{"human": ..., "assistant": ...}``, or the entry."""
    if not isinstance(entry, dict) or speaker_of(entry) is not None:
        return [entry]
    pair = present(entry)
    question, answer = (take(pair, keys) for keys in _PAIR_KEYS.values())
    if question is None:
        return [entry]
    if answer is None:
        return [pair | _message("user", question)]
    return [_message("user", question), pair | _message("assistant", answer)]


def _history(row: dict[str, Any]) -> list[Any]:
    if is_empty(row.get("history")):
        return []
    history = field(row, "history", list)
    del row["history"]
    if _are_messages(history):
        return history
    if not all(
        hasattr(pair, "__len__") and len(pair) == 2 and not isinstance(pair, str | dict) for pair in history
    ):
        raise DataError(f"'history' must hold pairs of a question and an answer, not {history!r:.60}")
    return [_message(role, text) for pair in history for role, text in zip(_PAIR_KEYS, pair, strict=True)]


def _question(row: dict[str, Any]) -> list[Any]:
    if not (is_empty(row.get("instruction")) or is_empty(row.get("input"))):
        lines = [text_of(row.pop(key), repr(key)) for key in ("instruction", "input")]
        return [_message("user", "\n".join(lines))]
    question = take(row, _QUESTION_KEYS)
    if question is None and not names_media(row):
        raise DataError(f"the row's question is empty; its keys are {', '.join(map(str, row)):.200}")
    if _are_messages(question):  # As in TRL, the answers inside a prompt are only context.
        return [message | {"loss": False} for message in question]
    if isinstance(question, str) and isinstance(row.get("situation"), str):  # As in SQA3D
        question = f"{row.pop('situation')} {question}".strip()
    return [_message("user", "" if question is None else question)]


def _answer(
    row: dict[str, Any], keys: tuple[str, ...], passed_through: Collection[str], notices: list[Notice]
) -> list[Any]:
    key = next((key for key in keys if not is_empty(row.get(key))), None)
    answer = take(row, keys)
    if answer is None or _are_messages(answer):
        return answer or []
    # Numbers under a key in the singular are one answer, such as a box.
    kinds = (str, int, float) if str(key).endswith("s") else str
    if isinstance(answer, list) and all(isinstance(entry, kinds) for entry in answer):
        if len(set(answer)) > 1 and key not in passed_through:
            message = f"A row has several answers under {key!r}, and only the first is used. To get all of "
            notices.append(Notice("several answers", f"{message}them for evaluation, set `fields: [{key}]`."))
        answer = answer[0]
    return [_message("assistant", answer) | {"reasoning": take(row, REASONING_KEYS)}]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) and speaker_of(entry) for entry in value)


def _message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}
